"""Who sends to whom in each round: the six topologies of Assran et al. (2019)."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from looseknit.errors import unknown_name

Graph = tuple[tuple[int, ...], ...]
"""The out-peers of each worker."""


@dataclass(frozen=True)
class Topology:
    """A list of offsets from a worker's rank, which rounds walk through, `peers` at a time."""

    offsets: Callable[[int, int], list[int]]
    """For a number of workers, and of peers a round."""

    two_way: bool = True
    """Offsets come as +d, -d, so with an even number of peers every round is symmetric."""

    bipartite: bool = False
    """Only an even and an odd rank talk."""

    def graph(self, size: int, round_: int, peers: int = 1) -> Graph:
        walk = _walk(self, size, peers)
        offsets = {walk[(round_ * peers + k) % len(walk)] for k in range(min(peers, len(walk)))}
        return _graph(self, size, frozenset(offsets))

    def neighbours(self, rank: int, size: int, peers: int = 1) -> list[int]:
        """Every worker that `rank` ever sends to or hears from, in the order of the walk."""
        others = [(rank + s * d) % size for s in (1, -1) for d in _walk(self, size, peers)]
        return list(dict.fromkeys(other for other in others if self._joins(rank, other)))

    def _joins(self, rank: int, other: int) -> bool:
        return (rank - other) % 2 == 1 if self.bipartite else rank != other


@functools.cache
def _walk(topology: Topology, size: int, peers: int) -> list[int]:
    return [
        offset
        for offset in topology.offsets(size, peers)
        if not topology.bipartite or any(_graph(topology, size, frozenset({offset})))
    ]


@functools.lru_cache(maxsize=1024)
def _graph(topology: Topology, size: int, offsets: frozenset[int]) -> Graph:
    targets = [sorted({(rank + offset) % size for offset in offsets}) for rank in range(size)]
    return tuple(
        tuple(other for other in others if topology._joins(rank, other))
        for rank, others in enumerate(targets)
    )


def _powers(base: int, limit: int) -> list[int]:
    return [base**i for i in range(limit.bit_length()) if base**i < limit]


def _both_ways(distances: list[int] | range) -> list[int]:
    return [sign * distance for distance in distances for sign in (1, -1)]


TOPOLOGIES = {
    "n-peer-exponential": Topology(
        lambda n, p: [j * power for power in _powers(p + 1, n) for j in range(1, p + 1)],
        two_way=False,
    ),
    "directed-exponential": Topology(lambda n, p: _both_ways(_powers(2, n))),
    "bipartite-exponential": Topology(
        lambda n, p: _both_ways([1] + [1 + power for power in _powers(2, n)[1:]]), bipartite=True
    ),
    "directed-linear": Topology(lambda n, p: _both_ways(range(1, n, 2))),
    "bipartite-linear": Topology(lambda n, p: _both_ways(range(1, n)), bipartite=True),
    "ring": Topology(lambda n, p: [1, -1]),
}


def find_topology(name: str) -> Topology:
    if name not in TOPOLOGIES:
        raise unknown_name("topology", name, TOPOLOGIES)
    return TOPOLOGIES[name]
