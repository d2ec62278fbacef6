"""`looseknit status`."""

import contextlib
import json as json_module
import time
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live

from looseknit.cluster.control.coordinator import CoordinatorError
from looseknit.cluster.control.pulse import FINISHED, PULSE_SECONDS, STOPPED
from looseknit.cluster.hub.invitation import SCHEME, find_invitation
from looseknit.cluster.limits import PATIENCE_SECONDS
from looseknit.errors import UsageError
from looseknit.status import sources
from looseknit.status.screen import problems, screen


def status(
    run: str | None = None,
    /,
    *,
    coordinator: str | None = None,
    invite: str | None = None,
    live: bool = False,
    json: bool = False,
) -> None:
    """Show each worker's step, loss and speed, each link's rate, and how far apart the workers are.

    Args:
        run: A run folder.
        coordinator: HOST:PORT, as the job was given it.
        invite: An invitation to the job's hub, or a file that holds one. Default: the variable
            LOOSEKNIT_INVITE.
        live: Keep showing it, until the job ends or Ctrl-C is pressed.
        json: Print one JSON object, or with --live one on each line.
    """
    console = Console(highlight=False)
    with _source(run, coordinator, invite) as source, contextlib.ExitStack() as stack:
        redraws = live and not json and console.is_terminal
        show = stack.enter_context(Live(console=console)).update if redraws else console.print
        for each in (
            _updates(source, 0 if coordinator else PATIENCE_SECONDS) if live else [source()]
        ):
            if json:
                print(json_module.dumps(each | {"problems": problems(each)}), flush=True)
            else:
                show(screen(each))


def _source(
    run: str | None, coordinator: str | None, invite: str | None
) -> contextlib.AbstractContextManager[sources.Source]:
    if [run, coordinator, invite].count(None) >= 2:
        if run is not None and not run.startswith(SCHEME):
            return contextlib.nullcontext(lambda: sources.of_folder(run))
        if coordinator is not None:
            return sources.of_store(coordinator)
        if invitation := find_invitation(run or invite):
            return sources.of_hub(invitation)
    raise UsageError("Give one of a run folder, --coordinator HOST:PORT and --invite.")


def _updates(source: sources.Source, patience: float) -> Iterator[sources.Status]:
    """A hub may come back. Meanwhile its last word grows old."""
    yield (found := source())
    answered_at = time.monotonic()
    while found["state"] not in (FINISHED, STOPPED):
        time.sleep(PULSE_SECONDS)
        try:
            found, answered_at = source(), time.monotonic()
        except CoordinatorError:
            if (seconds := time.monotonic() - answered_at) > patience:
                raise
            found = found | {"state": sources.SILENT, "age_seconds": round(seconds, 1)}
        yield found
