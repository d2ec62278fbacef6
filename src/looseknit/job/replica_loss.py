"""What becomes of a replica of several workers when the job goes on without it.

Its workers may be in different collectives by then, so they cannot take another's state where they
stand, as a single worker does. Their launcher starts them again, and they join as newcomers.
"""

import os
import signal

from looseknit.cluster.control.events import DIED, FINISHED, STOPPED
from looseknit.cluster.process_groups import explain
from looseknit.cluster.reports import LeftOutError, own_life, report
from looseknit.errors import WorkerLostError
from looseknit.job.worker import Worker

_MOST_RETURNS = 100
_ENDING_SECONDS = 2.0


def follow_replica(worker: Worker) -> None:
    """The agent's thread acts, since the worker's own may be waiting for a frozen sibling."""
    group = worker.group

    def on_own_loss(rank: int, reason: str, others_go_on: bool) -> None:
        has_ended = reason in (DIED, FINISHED, STOPPED) or reason.startswith(
            ("left ", "could not j")
        )
        if has_ended or not worker.has_begun:  # the launcher sees an end for itself
            return
        if others_go_on and worker.policy.spares_members and own_life() < _MOST_RETURNS:
            report(returns=f"Worker {rank} {reason}.")
        else:
            group.runtime.call(lambda: os.kill(os.getpid(), signal.SIGKILL), group.limits.timeout)

    if group.siblings.size > 1:
        group.on_own_loss = on_own_loss


def as_replicas_loss(worker: Worker, error: Exception) -> Exception:
    """If a sibling has died, the launcher is about to end this worker too, and to say why."""
    group = worker.group
    if group.siblings.size == 1 or not worker.has_begun or not explain(group, error):
        return error
    if isinstance(error, WorkerLostError) and group.is_member:
        return error
    group.runtime.sleep(_ENDING_SECONDS)
    if isinstance(error, WorkerLostError) or not worker.policy.spares_members:
        return error
    return LeftOutError(
        f"Worker {group.rank} has lost touch with the others of its replica. They have ended, or "
        "did not come to the same call. All must run the same loop, forward passes included."
    )
