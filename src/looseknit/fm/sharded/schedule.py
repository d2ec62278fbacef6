"""The order in which workers ask, serve, compute and merge, so that no result depends on timing.

While a worker computes the first half of a round, the last round's replies and the next one's
request are under way. During the second half, the next round's weights are. So those lack the
changes of one round.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from looseknit.fm.kernels.compiling import Array
from looseknit.fm.sharded.buffers import RoundBuffers
from looseknit.fm.sharded.team import FIRST_FREE_TAG, ClusterTeam, Transfer
from looseknit.fm.sharded.working_set import WorkingSet

_REQUESTS, _WEIGHTS, _REPLIES = range(FIRST_FREE_TAG, FIRST_FREE_TAG + 3)

ROUNDS_IN_FLIGHT = 3
"""One is asked for, one is computed, and one is merged."""


class WorkerRound(Protocol):
    """A worker's part, with its own rows and as an owner. A list has an array for each worker.

    Messages are float32, and one that has arrived may run on beyond its end.
    """

    own: WorkingSet
    buffers: RoundBuffers

    def longest(self, features: int) -> int:
        """Of a message about so many."""

    def serve(self, requests: list[Array]) -> list[Array]:
        """Takes slots, and gives their weights."""

    def receive(self, weights: list[Array]) -> None: ...

    def compute(self, half: int) -> float: ...

    def reply(self) -> list[Array]: ...

    def merge(self, replies: list[Array]) -> None: ...


def run_rounds(team: ClusterTeam, rounds: Iterator[WorkerRound], most_features: int) -> float:
    """Every worker has equally many. Returns the sum of what `compute` gave."""
    merging, total = None, 0.0
    if following := _ask(team, rounds, most_features):
        following.serve()
    while current := following:
        following = _ask(team, rounds, most_features)
        current.round.receive(current.weights.wait())
        total += current.round.compute(half=0)
        if merging:
            merging.round.merge(merging.replies.wait())
        if following:
            following.serve()
        total += current.round.compute(half=1)
        current.replies.send(current.round.reply())
        merging = current
    if merging:
        merging.round.merge(merging.replies.wait())
    return total


class _Swap:
    """A message from every worker to every other. gloo sends only into room that is waiting."""

    def __init__(self, team: ClusterTeam, tag: int, rooms: Sequence[Array]) -> None:
        self._team, self._tag, self._coming = team, tag, team.receive(tag, rooms)
        self._going: Transfer

    def send(self, parts: list[Array]) -> None:
        self._going = self._team.send(self._tag, parts)

    def wait(self) -> list[Array]:
        parts = self._coming.wait()
        parts[self._team.rank] = self._going.wait()[self._team.rank]
        return parts


class _RoundInFlight:
    def __init__(self, team: ClusterTeam, round: WorkerRound, most_features: int) -> None:
        self._team, self.round, own = team, round, round.own
        self.weights = self._expect(_WEIGHTS, own.slots)
        # Taken even if unused, so that every round asks for its buffers in the same order.
        rooms = [round.buffers.empty(np.uint32, 1 + most_features) for _ in own.slots]
        if not own.last.requests:
            self._requests = _Swap(team, _REQUESTS, rooms)
            self._requests.send([np.append(np.uint32(len(slots)), slots) for slots in own.slots])

    def serve(self) -> None:
        last = self.round.own.last
        if not last.requests:
            last.requests = [each[1 : 1 + int(each[0])].copy() for each in self._requests.wait()]
        self.replies = self._expect(_REPLIES, last.requests)
        self.weights.send(self.round.serve(last.requests))

    def _expect(self, tag: int, requests: list[Array]) -> _Swap:
        sizes, buffers = map(self.round.longest, map(len, requests)), self.round.buffers
        return _Swap(self._team, tag, [buffers.empty(np.float32, size) for size in sizes])


def _ask(
    team: ClusterTeam, rounds: Iterator[WorkerRound], most_features: int
) -> _RoundInFlight | None:
    round = next(rounds, None)
    return _RoundInFlight(team, round, most_features) if round else None
