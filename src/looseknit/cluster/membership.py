"""Who is in a job: the result of events, which every worker applies in one order.

A worker has a rank, which its replacement inherits, and an id, which is never used again. A
founder's id is its rank.
"""

from dataclasses import dataclass
from typing import NamedTuple

FINISHED, STOPPED = "finished", "stopped with the job"
CRASHED = "left with"
"""Followed by an exception of the worker's own."""


@dataclass(frozen=True)
class Knock:
    """A process asks to be let in. If it is a member, it gives up its place first."""

    by: int
    rank: int
    process: str
    reason: str


@dataclass(frozen=True)
class Admit:
    """A member hands its state to a candidate, which is then due at the member's next meeting."""

    by: int
    worker: int
    meeting: int


@dataclass(frozen=True)
class Lose:
    by: int
    worker: int
    reason: str


@dataclass(frozen=True)
class Save:
    """Everyone is to write a checkpoint and, if there is a `signal`, to stop."""

    by: int
    number: int
    """From 1. Of two that ask for the same, one is enough."""
    signal: int = 0


Event = Knock | Admit | Lose | Save


class View(NamedTuple):
    """The members after one change."""

    version: int
    workers: tuple[int, ...]
    """In the order of their ranks."""
    newcomer: int = -1
    lost: int = -1
    fewest: int = 0
    """The least strength that the job has had. Members that only stepped out still count."""


class Membership:
    def __init__(self, founders: int) -> None:
        self.version = 0
        """How many events have been applied."""
        self.members = tuple(range(founders))
        """Longest-serving first."""
        self.candidates: tuple[int, ...] = ()
        self.ranks = {worker: worker for worker in self.members}
        self.lost: dict[int, str] = {}
        self.admissions: dict[int, Admit] = {}
        self.saves: list[Save] = []
        self.views = [View(0, self.members, fewest=founders)]
        self.world_size = self._founders = founders
        self._returning: set[int] = set()

    @property
    def present(self) -> tuple[int, ...]:
        return self.members + self.candidates

    @property
    def newest_id(self) -> int:
        """Of the candidate whose knock was the last event."""
        return self._founders + self.version

    def allows(self, event: Event) -> bool:
        match event:
            case Knock():
                return self.members != (event.by,)  # the last member has nobody to learn from
            case Admit():
                free = self.holder_of(self.ranks[event.worker]) is None
                return free and event.by in self.members and event.worker in self.candidates
            case Lose():
                return event.by in self.present and event.worker in self.present
            case Save():
                needed = bool(event.signal) or event.number > len(self.saves)
                stopping = bool(self.saves and self.saves[-1].signal)
                return event.by in self.members and needed and not stopping

    def apply(self, event: Event) -> None:
        self.version += 1
        match event:
            case Knock():
                self.ranks[self.newest_id] = event.rank
                if event.by in self.members:
                    self._returning.add(self.newest_id)
                self.candidates += (self.newest_id,)
                self._remove(event.by, event.reason)
            case Admit():
                self.admissions[event.worker] = event
                self.candidates = _without(self.candidates, event.worker)
                self.members += (event.worker,)
                self.world_size = max(self.world_size, self.ranks[event.worker] + 1)
                self._add_view(newcomer=event.worker)
            case Lose():
                self._remove(event.worker, event.reason)
            case Save():
                self.saves.append(event)

    def holder_of(self, rank: int) -> int | None:
        return next((worker for worker in self.members if self.ranks[worker] == rank), None)

    def view_at(self, version: int) -> View:
        return next(view for view in reversed(self.views) if view.version <= version)

    def fate(self, worker: int) -> str:
        return f"Worker {self.ranks[worker]} {self.lost[worker]}."

    def crashes(self) -> list[tuple[int, str]]:
        """The ranks and fates of those that ended in an exception."""
        crashed = (worker for worker, how in list(self.lost.items()) if how.startswith(CRASHED))
        return [(self.ranks[worker], self.fate(worker)) for worker in crashed]

    def _remove(self, worker: int, reason: str) -> None:
        if worker in self.present:
            self.lost[worker] = reason
            self.members = _without(self.members, worker)
            self.candidates = _without(self.candidates, worker)
            self._add_view(lost=worker)

    def _add_view(self, newcomer: int = -1, lost: int = -1) -> None:
        strength = len(self.members) + len(self._returning.intersection(self.candidates))
        workers = tuple(sorted(self.members, key=self.ranks.__getitem__))
        fewest = min(self.views[-1].fewest, strength)
        self.views.append(View(self.version, workers, newcomer, lost, fewest))


def _without(workers: tuple[int, ...], worker: int) -> tuple[int, ...]:
    return tuple(other for other in workers if other != worker)
