"""Who is in a job: a pure fold over the events of its log.

A worker has a rank, which its replacement inherits, and an id, which is never used again. A
founder's id is its rank.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from looseknit.cluster.control.events import CRASHED, Admit, Confirm, Elect, Event, Join, Lose, Save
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
    def founded_by(cls, addresses: Sequence[str]) -> "Membership":
        workers = tuple(range(len(addresses)))
        ranks, view = {w: w for w in workers}, MemberView(0, workers, fewest=len(workers))
        voters = (Electorate.of(0, addresses),)
        return cls(len(workers), workers, ranks, dict(enumerate(addresses)), (view,), voters)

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

    def fate(self, worker: int) -> str:
        return f"Worker {self.ranks[worker]} {self.lost[worker]}."

    def crashes(self) -> list[tuple[int, str]]:
        """The ranks and fates of those that ended in an exception."""
        crashed = (worker for worker, how in self.lost.items() if how.startswith(CRASHED))
        return [(self.ranks[worker], self.fate(worker)) for worker in crashed]

    def allows(self, event: Event) -> bool:
        match event:
            case Join():
                has_donor = any(worker != event.replaces for worker in self.members)
                return has_donor and self.id_of(event.address) == event.replaces
            case Admit():
                known = event.by in self.members and event.worker in self.candidates
                return known and self.holder_of(self.ranks[event.worker]) is None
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
                return then._with_candidate(event)._without(event.replaces, event.reason)
            case Admit():
                return replace(
                    then,
                    admissions={**self.admissions, event.worker: event},
                    candidates=_except(self.candidates, event.worker),
                    members=(*self.members, event.worker),
                )._with_view(newcomer=event.worker)
            case Lose():
                gone = {self.addresses[event.worker]} if event.abstains else set()
                electorates = tuple(e._replace(voters=e.voters - gone) for e in self.electorates)
                return replace(then, electorates=electorates)._without(event.worker, event.reason)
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
