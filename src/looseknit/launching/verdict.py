"""The one error, if any, that stands for how this machine's workers ended."""

import signal
from collections.abc import Sequence

from looseknit.cluster.control.events import DIED
from looseknit.errors import LooseknitError, UsageError
from looseknit.launching.crew import Process

_CAUSES_FIRST = ("usage", "failure", "lost", "left out")


class StoppedError(LooseknitError):
    def __init__(self, number: int, advice: str | None) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}. {advice or ''}".strip())
        self.exit_code = 128 + number


def why_unfinished(
    ended: Sequence[Process], stop: int, advice: str | None
) -> LooseknitError | None:
    """None if every worker exited 0, as those of a script with no job in it may."""
    failed = [process for process in ended if process.code]
    if not failed:
        return None
    if stop:
        return StoppedError(stop, advice)
    for kind in _CAUSES_FIRST:
        for process in failed:
            if process.said.get("kind") == kind:
                error = _with_causes(process.said["error"], failed)
                return (UsageError if kind == "usage" else LooseknitError)(error)
    return LooseknitError(f"Worker {failed[0].rank} {failed[0].cause}. {advice or ''}".strip())


def _with_causes(error: str, failed: Sequence[Process]) -> str:
    """Workers know only that another has died. Its launcher knows how."""
    for process in reversed(failed):
        worker = f"Worker {process.rank}"
        error = error.replace(f"{worker} {DIED}.", f"{worker} {process.cause}.")
    return error


def failure_after_finish(ended: Sequence[Process], stop: int) -> LooseknitError | None:
    """In what a script does after training. A death counts only if that work needed the worker."""
    finishers = [process for process in ended if "finished" in process.said]
    if not stop and not all(process.code for process in finishers):
        finishers = [p for p in finishers if (p.code or 0) > 0 or p.rank in p.said["needed"]]
    return why_unfinished(finishers, stop, advice=None)


def crash_for_good(ended: Sequence[Process], finishers: Sequence[int]) -> LooseknitError | None:
    """A kill is a machine's bad luck. An exception may be a bug, or data that went unlearned."""
    for rank, fate in (crash for process in ended for crash in process.said.get("crashed", ())):
        if rank not in finishers:
            return LooseknitError(
                f"{fate} The others finished without it. Their model may lack what that worker's "
                "data would have taught, so mend the cause before you rely on it."
            )
    return None
