"""Counts over all workers, such as of tokens, with no wait at each step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

Counts = Mapping[str, float]


@dataclass
class JobCounts:
    """The library adds this worker's part to its counters. `estimate` then adds as much for each
    other worker, and `make_exact` makes the totals exact when the workers next meet."""

    workers: int
    exact: Counts
    own: Counts = field(default_factory=dict)
    """What this worker has counted since."""

    def totals(self) -> Counts:
        return {name: n + self.own.get(name, 0) * self.workers for name, n in self.exact.items()}

    def estimate(self, counters: Counts) -> Counts:
        totals = self.totals()
        self.own = {name: self.own.get(name, 0) + counters[name] - totals[name] for name in totals}
        return self.totals()

    def make_exact(self, owns: Sequence[Counts]) -> Counts:
        self.exact = {
            name: n + sum(own.get(name, 0) for own in owns) for name, n in self.exact.items()
        }
        self.workers, self.own = len(owns), {}
        return self.exact
