"""Which part of the data is this worker's, as workers come and go."""

import itertools
import json
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from looseknit.cluster.cluster import Cluster

_MOST_AHEAD = 8


class Deal(NamedTuple):
    """A worker that came after the deal sits with another, and repeats its share."""

    seat: int
    seats: int
    start: int = 0
    """Examples before this one were done before the job resumed."""

    @classmethod
    def among(cls, ranks: Sequence[int], rank: int, start: int = 0) -> "Deal":
        return cls(ranks.index(rank) if rank in ranks else rank % len(ranks), len(ranks), start)


class Dealer:
    def __init__(self, cluster: Cluster, lock_step: bool) -> None:
        self._cluster, self._roster = cluster, cluster.roster
        self._fixed = lock_step or cluster.roster.alone
        self._deals: dict[int, Deal] = {}

    def at_last_meeting(self) -> Deal:
        return Deal.among(self._ranks(self._roster.members), self._roster.rank)

    def now(self) -> Deal:
        return Deal.among(self._ranks(self._roster.membership.members), self._roster.rank)

    def of_epoch(self, epoch: int, start: int) -> Deal:
        """The first worker to reach an epoch deals it, to those that it knows to be alive."""
        if self._fixed:
            return self.at_last_meeting()._replace(start=start)
        if epoch not in self._deals:
            clerk = self._cluster.clerk
            ours = json.dumps([self._ranks(self._roster.membership.members), start])
            asked = clerk.begin(lambda store: store.compare_set(f"deal/{epoch}", "", ours))
            ranks, start = json.loads(clerk.result(asked))
            self._deals = {epoch: Deal.among(ranks, self._roster.rank, start)}
        return self._deals[epoch]

    def tickets(self, epoch: int) -> Iterator[int]:
        """0, 1, 2 and so on, each to whichever worker asks first. The first is asked for now."""
        if self._roster.alone:
            return itertools.count()
        clerk = self._cluster.clerk

        def ask() -> Future[int]:
            return clerk.begin(lambda store: store.add(f"tickets/{epoch}", 1) - 1)

        def take(asked: deque[Future[int]]) -> Iterator[int]:
            while True:
                # As few ahead as hide the round trip: a ticket held is a batch that others lack.
                if not asked[0].done() and len(asked) < _MOST_AHEAD:
                    asked.append(ask())
                asked.append(ask())
                yield clerk.result(asked.popleft())

        return take(deque([ask()]))

    def _ranks(self, workers: Sequence[int]) -> list[int]:
        return sorted(self._roster.membership.ranks[worker] for worker in workers) or [0]
