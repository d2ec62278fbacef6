"""Barriers, at which every member brings a value and all get the same answer.

The leader releases them. Each member keeps the last release, so that if the leader dies having
told only some, the others learn it from those.
"""

from typing import Any, NamedTuple

from looseknit.cluster.control.membership_log import Head, MembershipLog


class Arrival(NamedTuple):
    number: int
    worker: int
    value: str


class Release(NamedTuple):
    number: int
    head: Head
    values: dict[int, str]
    """By id, of the members at that head."""

    def encode(self) -> list[Any]:
        return [self.number, self.head, list(self.values.items())]

    @classmethod
    def decode(cls, plain: list[Any]) -> "Release":
        return cls(plain[0], Head(*plain[1]), dict(plain[2]))


class Barrier:
    def __init__(self, passed: int = 0) -> None:
        self.passed = passed
        self.own: Arrival | None = None
        """While this worker waits."""
        self.last: Release | None = None
        self.arrivals: dict[str, Arrival] = {}
        """By address. Others send theirs to whoever they take for the leader."""

    def has_arrived(self, worker: int, log: MembershipLog) -> bool:
        arrival = self.arrivals.get(log.membership.addresses[worker])
        return arrival is not None and arrival[:2] == (self.passed + 1, worker)

    def release(self, log: MembershipLog) -> bool:
        """For the leader. Returns whether all members had come."""
        members, addresses = log.membership.members, log.membership.addresses
        if not self.own or not all(self.has_arrived(worker, log) for worker in members):
            return False
        values = {worker: self.arrivals.pop(addresses[worker]).value for worker in members}
        self.accept(Release(self.passed + 1, log.head, values), log)
        return True

    def accept(self, release: Release, log: MembershipLog) -> None:
        """Not if it is from a leader that was replaced before anyone here heard of it."""
        since = log.entries[release.head.version :]
        fits = log.begins_with(release.head) and all(e.barriers >= release.number for e in since)
        awaited = self.own and self.own.number == release.number
        if fits and self.own and awaited and self.own.worker in release.values:
            self.passed, self.own, self.last = release.number, None, release
