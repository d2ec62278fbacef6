"""What our launcher and its workers tell each other."""

import contextlib
import json
import os
from typing import Any, NamedTuple

from looseknit.errors import LooseknitError, WorkerLostError

LAUNCHER_VARIABLE = "LOOSEKNIT_LAUNCHER"
_LONGEST_ERROR = 8000


class Briefing(NamedTuple):
    """The value of `LAUNCHER_VARIABLE`."""

    launcher: int
    """Its process id."""
    founders: int
    life: int
    min_workers: int | None
    job: int
    """Its number at the coordinator."""
    replica_size: int = 1
    replica_store: str = ""
    """A file through which the workers of its replica find each other."""
    pipe: int = -1


class Death(NamedTuple):
    """A line under `deaths_key`: that rank will not come to found a job."""

    rank: int
    cause: str


class LeftOutError(WorkerLostError):
    """The job has finished, or may go on elsewhere: this worker's failure is not the job's."""


def scope_of(job: int, attempt: object) -> str:
    """Begins the keys of its workers, which a launcher may start again in another `attempt`.

    Workers that no launcher has numbered use the same in every version, and so notice a mixture.
    """
    return f"job/{job}/{attempt}" if job else str(attempt)


def deaths_key(scope: str) -> str:
    return f"{scope}/deaths"


def briefing() -> Briefing | None:
    text = os.environ.get(LAUNCHER_VARIABLE)
    return Briefing(*json.loads(text)) if text else None


def own_life() -> int:
    return found.life if (found := briefing()) else 0


def own_replica_size() -> int:
    return found.replica_size if (found := briefing()) else 1


def is_orphan() -> bool:
    """Whether the launcher was killed, in which case its workers are about to be."""
    return bool((found := briefing()) and found.launcher != os.getppid())


def report(**facts: Any) -> bool:
    """Returns whether there was a launcher to tell."""
    if (found := briefing()) and not is_orphan():
        with contextlib.suppress(OSError):
            os.write(found.pipe, json.dumps(facts).encode() + b"\n")
            return True
    return False


def report_error(error: LooseknitError) -> bool:
    """The launcher prints one error for all its workers, and learns whether a restart may help."""
    kind = "usage" if error.exit_code == 2 else "failure"
    if isinstance(error, WorkerLostError):
        kind = "left out" if isinstance(error, LeftOutError) else "lost"
    return report(error=str(error)[:_LONGEST_ERROR], kind=kind)
