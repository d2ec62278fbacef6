"""Which part of the data is this worker's, as workers come and go."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from looseknit.cluster.control.membership import Membership
from looseknit.cluster.group import Group
from looseknit.cluster.tickets import Tickets

Example = TypeVar("Example")

_OF_STEPS = -1  # the epoch whose tickets count them


class Share(NamedTuple):
    """A worker that came after the data was shared out sits with another, and repeats its share."""

    seat: int
    seats: int
    start: int = 0
    """Examples before this one were done before the job resumed."""
    stand_in: int | None = None
    """The sibling's seat whose batch it repeats, in a step that has none for it."""

    def of(self, step: list[Example], seat: int) -> list[Example]:
        """The batch of that seat, which under `balance` need not be its own."""
        if len(step) <= seat and self.stand_in is not None:
            seat -= self.seat - self.stand_in
        return step[seat :: self.seats]


def share_at_last_barrier(group: Group) -> Share:
    return _among(group.members, group.agreed, group.rank)


def share_now(group: Group) -> Share:
    return _as_one(group, _among(group.membership.members, group.membership, group.rank))


def share_of_epoch(group: Group, epoch: int) -> Share:
    """Among the members as they were when the first of them came to it. It asks nobody."""
    if group.own.epochs <= epoch:
        group.own.epochs = epoch + 1
        group.hurry()
    return _as_one(group, _among(group.log.members_in_epoch(epoch), group.membership, group.rank))


def tickets(group: Group, epoch: int, share: Share) -> Iterator[int]:
    """A replica claims a batch for each of its workers at once."""
    size, index = group.siblings.size, group.siblings.index
    claims = (
        Tickets(group, epoch, share.seat // size, share.seats // size)
        if _claims(group)
        else itertools.count()
    )
    return (group.siblings.first("a batch", ticket) * size + index for ticket in claims)


def step_counts(group: Group, first: int) -> Iterator[int]:
    """After each step, how far the job has come from step `first`: all steps over its founders."""
    if not _claims(group):
        return itertools.count(first + 1)
    replicas = group.founders // group.siblings.size
    seat = group.rank // group.siblings.size % replicas
    tickets = Tickets(group, _OF_STEPS, seat, replicas, first * replicas)
    return (1 + ticket // replicas for ticket in tickets)


def _claims(group: Group) -> bool:
    return not group.alone and not group.siblings.index


def _as_one(group: Group, share: Share) -> Share:
    """The workers of a replica may have heard of different changes."""
    seat, seats = group.siblings.first("the start of a pass", share[:2])
    return Share(seat + group.siblings.index, seats)


def _among(workers: Sequence[int], membership: Membership, rank: int) -> Share:
    ranks = sorted(membership.ranks[worker] for worker in workers) or [0]
    return Share(ranks.index(rank) if rank in ranks else rank % len(ranks), len(ranks))
