"""Who is in a job: a pure fold over the events of its log.

A worker has a rank, which its replacement inherits, and an id, which is never used again. A
founder's id is its rank. Runs of `replica_size` ranks are replicas, which come and go as one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from looseknit.cluster.control.events import (
    CRASHED,
    FINISHED,
    STOPPED,
    WENT_WITH,
    Admit,
    Confirm,
    Elect,
    Event,
    Join,
    Lose,
    Save,
)
from looseknit.cluster.control.quorum import Electorate, merged

NOBODY = -1
Precedence = tuple[int, int, int, str]


class MemberView(NamedTuple):
    """The members after one change."""

    version: int
    workers: tuple[int, ...]
    """In the order of their ranks."""
    newcomer: int = NOBODY
    lost: int = NOBODY
    fewest: int = 0
    """The least strength that the job has had. Members that only stepped out still count."""


@dataclass(frozen=True)
class Membership:
    founders: int
    members: tuple[int, ...]
    """Longest-serving first."""
    ranks: Mapping[int, int]
    addresses: Mapping[int, str]
    views: tuple[MemberView, ...]
    electorates: tuple[Electorate, ...]
    """The last that was confirmed, and any since."""
    replica_size: int = 1
    version: int = 0
    """How many events have been applied."""
    candidates: tuple[int, ...] = ()
    returning: frozenset[int] = frozenset()
    """Candidates that were members until they asked."""
    lost: Mapping[int, str] = field(default_factory=dict)
    admissions: Mapping[int, Admit] = field(default_factory=dict)
    saves: int = 0
    stop: int = 0
    """The signal that came with the last `Save`."""
    election: int = 0
    """The version after the `Elect` that awaits its `Confirm`, if one does."""

    @classmethod
    def founded_by(cls, addresses: Sequence[str], replica_size: int = 1) -> "Membership":
        workers = tuple(range(len(addresses)))
        ranks, view = {w: w for w in workers}, MemberView(0, workers, fewest=len(workers))
        voters, by_id = (Electorate.of(0, addresses),), dict(enumerate(addresses))
        return cls(len(workers), workers, ranks, by_id, (view,), voters, replica_size)

    @property
    def leader(self) -> int:
        return self.members[0] if self.members else NOBODY

    @property
    def present(self) -> tuple[int, ...]:
        return self.members + self.candidates

    @cached_property
    def present_addresses(self) -> tuple[str, ...]:
        return tuple(self.addresses[worker] for worker in self.present)

    @cached_property
    def world_size(self) -> int:
        return max([self.founders, *(self.ranks[worker] + 1 for worker in self.admissions)])

    @cached_property
    def has_quorum(self) -> bool:
        """Whether no other side can have one."""
        first, *later = self.electorates
        return not later and first.voters.issubset(self.present_addresses)

    @cached_property
    def precedence(self) -> Precedence:
        """When two sides meet, the one with more of this keeps its log and its work."""
        terms = [electorate.term for electorate in self.electorates]
        return terms[0], max(terms), len(self.present), "".join(self.present_addresses[:1])

    def id_of(self, address: str) -> int:
        """The last that the process had."""
        return self._ids.get(address, NOBODY)

    def holder_of(self, rank: int) -> int | None:
        return next((worker for worker in self.members if self.ranks[worker] == rank), None)

    def replica_of(self, worker: int) -> tuple[int, ...]:
        """By rank: a member's fellow members, or the latest of a candidate's fellow candidates."""
        among, size = self.members if worker in self.members else self.candidates, self.replica_size
        if size == 1 or worker not in among:
            return (worker,)
        replica, ranks = self.ranks[worker] // size, self.ranks
        by_rank = {ranks[other]: other for other in among if ranks[other] // size == replica}
        return tuple(by_rank[rank] for rank in sorted(by_rank))

    def fate(self, worker: int) -> str:
        return f"Worker {self.ranks[worker]} {self.lost[worker]}."

    def crashes(self) -> list[tuple[int, str]]:
        """The ranks and fates of those that ended in an exception."""
        crashed = (worker for worker, how in self.lost.items() if how.startswith(CRASHED))
        return [(self.ranks[worker], self.fate(worker)) for worker in crashed]

    def allows(self, event: Event) -> bool:
        match event:
            case Join():
                has_donor = bool(set(self.members).difference(self.replica_of(event.replaces)))
                return has_donor and self.id_of(event.address) == event.replaces
            case Admit():
                donors, newcomers = self.replica_of(event.by), self.replica_of(event.worker)
                known = event.by in self.members and event.worker in self.candidates
                whole = len(donors) == len(newcomers) == self.replica_size
                vacant = known and all(self.holder_of(self.ranks[w]) is None for w in newcomers)
                return whole and vacant and (donors[0], newcomers[0]) == (event.by, event.worker)
            case Lose():
                return event.worker in self.present
            case Save():
                return not self.stop and (bool(event.signal) or event.number > self.saves)
            case Elect():
                is_in_force = self.electorates[0].voters == set(self.present_addresses)
                return not self.election and not (is_in_force and len(self.electorates) == 1)
            case Confirm():
                return bool(self.election)

    def after(self, event: Event) -> "Membership":
        then = replace(self, version=self.version + 1)
        match event:
            case Join():
                return then._with_candidate(event)._after_loss(Lose(event.replaces, event.reason))
            case Admit():
                replicas = self.replica_of(event.by), self.replica_of(event.worker)
                for donor, newcomer in zip(*replicas, strict=True):
                    then = then._with_member(Admit(donor, newcomer, event.barriers))
                return then
            case Lose():
                return then._after_loss(event)
            case Save():
                return replace(then, saves=self.saves + 1, stop=event.signal)
            case Elect():
                term = 1 + max(electorate.term for electorate in self.electorates)
                electorates = (*self.electorates, Electorate.of(term, self.present_addresses))
                return replace(then, electorates=electorates, election=then.version)
            case Confirm():
                return replace(then, electorates=self.electorates[-1:], election=0)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {address: worker for worker, address in self.addresses.items()}

    def _with_candidate(self, join: Join) -> "Membership":
        worker = self.founders + self.version
        brought = (Electorate(term, name, frozenset(v)) for term, name, v in join.electorates)
        return replace(
            self,
            ranks={**self.ranks, worker: join.rank},
            addresses={**self.addresses, worker: join.address},
            candidates=(*self.candidates, worker),
            returning=self.returning | ({worker} if join.replaces in self.members else set()),
            electorates=merged(self.electorates, brought),
            election=0,
        )

    def _with_member(self, admission: Admit) -> "Membership":
        return replace(
            self,
            admissions={**self.admissions, admission.worker: admission},
            candidates=_except(self.candidates, admission.worker),
            members=(*self.members, admission.worker),
        )._with_view(newcomer=admission.worker)

    def _after_loss(self, loss: Lose) -> "Membership":
        """Those who leave with the whole job each go in their own time."""
        takes_all = loss.worker in self.members and loss.reason not in (FINISHED, STOPPED)
        siblings = _except(self.replica_of(loss.worker), loss.worker) if takes_all else ()
        gone = {self.addresses[worker] for worker in (loss.worker, *siblings) if loss.abstains}
        electorates = tuple(e._replace(voters=e.voters - gone) for e in self.electorates)
        then = replace(self, electorates=electorates)._without(loss.worker, loss.reason)
        for sibling in siblings:
            then = then._without(sibling, f"{WENT_WITH} {self.ranks[loss.worker]}")
        return then

    def _without(self, worker: int, reason: str) -> "Membership":
        if worker not in self.present:
            return self
        return replace(
            self,
            lost={**self.lost, worker: reason},
            members=_except(self.members, worker),
            candidates=_except(self.candidates, worker),
            election=0,
        )._with_view(lost=worker)

    def _with_view(self, newcomer: int = NOBODY, lost: int = NOBODY) -> "Membership":
        strength = len(self.members) + len(self.returning.intersection(self.candidates))
        workers = tuple(sorted(self.members, key=self.ranks.__getitem__))
        fewest = min(self.views[-1].fewest, strength)
        view = MemberView(self.version, workers, newcomer, lost, fewest)
        return replace(self, views=(*self.views, view))


def _except(workers: tuple[int, ...], worker: int) -> tuple[int, ...]:
    return tuple(other for other in workers if other != worker)
