"""Who came and who went, in words."""

import logging
import time
from itertools import pairwise
from typing import NamedTuple

from looseknit.cluster.control.events import CRASHED, CUT_OFF, FINISHED, STOPPED, WENT_WITH
from looseknit.cluster.control.membership import NOBODY
from looseknit.cluster.control.membership_log import MembershipLog

log = logging.getLogger(__name__)


class Change(NamedTuple):
    time: float
    worker: int
    """Its rank."""
    event: str
    """How it was lost, or that it joined."""


def farewell_after(error: BaseException | None, is_orderly: bool) -> str:
    if error is None:
        return FINISHED
    at_fault = isinstance(error, Exception) or getattr(error, "code", None)
    how = CRASHED if at_fault and not is_orderly else "left after"
    return f"{how} {type(error).__name__}: {error}".splitlines()[0].rstrip(".: ")[:500]


def own_loss(before: MembershipLog, after: MembershipLog, address: str) -> tuple[int, str] | None:
    """If that process is a member no more: the rank in its replica that went first, and why."""
    then, now = before.membership, after.membership
    if (own := then.id_of(address)) not in then.members:
        return None
    if not after.begins_with(before.head):
        return then.ranks[own], CUT_OFF
    fates = ((then.ranks[w], now.lost[w]) for w in then.replica_of(own) if w in now.lost)
    causes = (fate for fate in fates if not fate[1].startswith(WENT_WITH))
    return None if own in now.members else next(causes, None)


def announce_changes(before: MembershipLog, after: MembershipLog, address: str) -> list[Change]:
    """The leader speaks for the job, and a worker that is left out says so itself."""
    then, now, changes = before.membership, after.membership, []
    own = then.id_of(address)
    if not after.begins_with(before.head):
        if own in then.members:
            log.warning("Worker %d %s, and is left out.", then.ranks[own], CUT_OFF)
        return []
    for earlier, view in pairwise(now.views[len(then.views) - 1 :]):
        worker = view.lost if view.newcomer == NOBODY else view.newcomer
        event = "joined" if worker == view.newcomer else now.lost[worker]
        if earlier.workers != view.workers:
            changes.append(Change(round(time.time(), 3), now.ranks[worker], event))
        if earlier.workers == view.workers or event in (FINISHED, STOPPED):
            continue
        if own == now.leader != NOBODY:
            log.warning(
                "Worker %d %s.",
                now.ranks[worker],
                "has joined" if worker == view.newcomer else event,
            )
        elif own == view.lost != NOBODY and not event.startswith(("left ", "could not join")):
            log.warning("Worker %d %s, and is left out.", now.ranks[worker], event)
    return changes
