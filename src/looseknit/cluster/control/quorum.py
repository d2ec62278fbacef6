"""Which side of a partition may write the model: dynamic voting (Jajodia and Mutchler, 1990).

Each process has a vote, which it keeps when it rejoins. A side with a quorum of the last voters
may elect itself as the next. Until all of it has heard of that, it needs a quorum of both.
"""

import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

Ties = Mapping[str, frozenset[str]]
"""By electorate, the half that reached the coordinator first."""


class Electorate(NamedTuple):
    term: int
    name: str
    voters: frozenset[str]
    """Addresses. A process that is known to have ended, or to have resigned, is taken out."""

    @classmethod
    def of(cls, term: int, voters: Collection[str]) -> "Electorate":
        name = f"{term}-{zlib.crc32(' '.join(sorted(voters)).encode()):08x}"
        return cls(term, name, frozenset(voters))

    def is_tied(self, side: Collection[str]) -> bool:
        return 0 < len(self.voters) == 2 * len(self.voters.intersection(side))

    def has_quorum(self, side: Collection[str], ties: Ties) -> bool:
        votes = self.voters.intersection(side)
        if self.is_tied(side):
            return self.name in ties and ties[self.name] & self.voters <= votes
        return 2 * len(votes) >= len(self.voters)


def merged(ours: tuple[Electorate, ...], theirs: Iterable[Electorate]) -> tuple[Electorate, ...]:
    """A process that changes sides brings the elections that it may have helped to complete."""
    by_name = {electorate.name: electorate for electorate in ours}
    for electorate in theirs:
        if known := by_name.get(electorate.name):
            by_name[known.name] = known._replace(voters=known.voters & electorate.voters)
        elif electorate.term > ours[0].term:
            by_name[electorate.name] = electorate
    return tuple(by_name.values())
