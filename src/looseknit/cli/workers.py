"""Being a worker of a command, or running that same command in several."""

import itertools
import json as json_module
import logging
import os
import sys
from collections.abc import Callable

from looseknit.cluster.hub.invitation import INVITE_VARIABLE, refusal_of
from looseknit.cluster.placement import (
    Placement,
    find_placement,
    is_torchruns_worker,
    was_restarted,
)
from looseknit.cluster.reports import briefing
from looseknit.errors import UsageError
from looseknit.launching.settings import LaunchSettings
from looseknit.runs.folder import RunFolder
from looseknit.runs.lock import require_idle
from looseknit.runs.session import Session

log = logging.getLogger(__name__)


def run_training(
    work: Callable[[Session], bool],
    session: Session,
    launching: LaunchSettings,
    arguments: list[str],
    json: bool,
) -> None:
    """`work` returns whether this worker ended as the leader."""
    out, is_again = session.out, _is_new_attempt()
    if is_again and Session(out, session.command).unfinished():
        session.overwrite = False
    elif is_again and not (briefing() or session.overwrite) and out.is_of(session.command):
        log.info("This run has finished.")  # the script was requeued during a later command
        return show_result(out, json)
    if briefing():
        work(session)
        return
    launches = needs_launcher(launching)
    for name in map(session.command.get, ("task", "strategy")):
        if name in ("fm", "allreduce") and launching.invitation():
            raise refusal_of(name)
    if not launching.join and (launches or not find_placement()):
        require_idle(session.out.path)
    session.find_run()  # to refuse before the data is read
    if launches:
        launch_again(arguments, launching)
    if launches or work(session):
        show_result(session.out, json)


def _is_new_attempt() -> bool:
    if was_restarted() or not is_torchruns_worker():
        return was_restarted()
    from looseknit.cluster.environment import torchrun_began_before

    return torchrun_began_before()


def needs_launcher(launching: LaunchSettings) -> bool:
    if briefing():
        return False
    launching.check()
    invitation = launching.invitation()
    if not (placement := own_placement(launching)):
        spans_hosts = launching.coordinator or invitation
        return bool(spans_hosts or launching.max_restarts or (launching.workers or 1) > 1)
    if invitation:
        os.environ[INVITE_VARIABLE] = invitation.encode()
    needs_ours = {
        "--max-restarts": launching.max_restarts,
        "--replica-size": launching.replica_size > 1,
        "--workers": launching.workers not in (None, placement.size),
    }
    for option in filter(needs_ours.get, needs_ours):
        raise UsageError(
            f"This process was started as one of {placement.size}, by torchrun, SLURM or RANK. "
            f"Leave {option} out, or start one process a machine and give --coordinator."
        )
    return False


def own_placement(launching: LaunchSettings) -> Placement | None:
    """Where torchrun, SLURM or RANK put this process, unless it is to be a host's launcher."""
    if launching.coordinator or launching.join or launching.hosts > 1:
        return None
    return find_placement(invited=launching.invitation() is not None)


def launch_again(arguments: list[str], launching: LaunchSettings, prefix_logs: bool = True) -> None:
    from looseknit.launching.launcher import launch

    # On a terminal the leader draws a bar, for which it needs the terminal itself.
    launch(worker_command(arguments), launching, prefix_logs and not sys.stderr.isatty())


def worker_command(arguments: list[str]) -> list[str]:
    """This same command, without its invitation: any user can read a command line."""
    pairs = itertools.pairwise(["", *arguments])
    kept = [word for before, word in pairs if "--invite" not in (before, word.partition("=")[0])]
    return [sys.executable, "-m", "looseknit", *kept]


def show_result(folder: RunFolder, json: bool) -> None:
    if not folder.is_finished() or folder.latest() != folder:
        log.info("The job has finished. The model is on the hosts whose workers saw it through.")
        return
    if json:
        print(json_module.dumps(folder.read_summary()), flush=True)
    log.info("The model is in %s", folder.model)
