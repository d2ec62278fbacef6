"""Which part of the data is this worker's, as workers come and go."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from looseknit.cluster.control.membership import Membership
from looseknit.cluster.group import Group
from looseknit.cluster.tickets import Tickets


class Share(NamedTuple):
    """A worker that came after the data was shared out sits with another, and repeats its share."""

    seat: int
    seats: int
    start: int = 0
    """Examples before this one were done before the job resumed."""


def share_at_last_barrier(group: Group) -> Share:
    return _among(group.members, group.agreed, group.rank)


def share_now(group: Group) -> Share:
    return _among(group.membership.members, group.membership, group.rank)


def share_of_epoch(group: Group, epoch: int) -> Share:
    """Among the members as they were when the first of them came to it. It asks nobody."""
    if group.own.epochs <= epoch:
        group.own.epochs = epoch + 1
        group.hurry()
    return _among(group.log.members_in_epoch(epoch), group.membership, group.rank)


def tickets(group: Group, epoch: int, share: Share) -> Iterator[int]:
    return itertools.count() if group.alone else Tickets(group, epoch, share.seat, share.seats)


def _among(workers: Sequence[int], membership: Membership, rank: int) -> Share:
    ranks = sorted(membership.ranks[worker] for worker in workers) or [0]
    return Share(ranks.index(rank) if rank in ranks else rank % len(ranks), len(ranks))
