"""How long the stochastic solver's rounds are, and which rows they take."""

from dataclasses import dataclass

import numpy as np

from looseknit.fm.engine import Pace, batches_of
from looseknit.fm.kernels.compiling import Array

_ROUND_ROWS, _ROUND_FEATURES = 100_000, 150_000
"""The most for each thread. Longer rounds send less for each row, and take more memory."""

_ROUNDS_A_STRETCH, _SHORT_ROUNDS_A_STRETCH = 6, 256
"""Between stretches nothing is under way, so a checkpoint can be taken."""
_RUNS_A_ROUND = 2048


@dataclass(frozen=True)
class RoundPlan:
    workers: int
    threads: int
    """Of the worker with the fewest."""
    delay: int | None
    features_a_row: float = 0.0
    """The distinct features of all rows, over their number. Rare ones fill a working set."""

    @property
    def longest(self) -> int:
        rows = min(_ROUND_ROWS, _ROUND_FEATURES / max(self.features_a_row, 1))
        return self.threads * max(int(rows), 1)

    def stretch(self, batch_size: int, size: int, seen: int) -> int:
        """The workers' rounds together have at most a quarter of the rows seen."""
        length = max(min(seen // (4 * self.workers), self._full_round(size)), batch_size)
        if self.delay is None:
            return _ROUNDS_A_STRETCH * length
        batches = _ROUNDS_A_STRETCH * (length // batch_size)
        return batch_size * min(batches, _SHORT_ROUNDS_A_STRETCH * (1 + self.delay))

    def length(self, pace: Pace) -> int:
        """A batch lacks the others' batches of its own round, and of the one before."""
        length = max(pace.stretch // _ROUNDS_A_STRETCH, pace.batch_size)
        return min(length, (1 + self.delay) // 2 * pace.batch_size) if self.delay else length

    def shuffle_within_rounds(self, order: Array, random: np.random.Generator) -> None:
        """So rounds keep their working sets. Short runs of rows stay together, for the cache."""
        for part in batches_of(order, self._full_round(len(order))):
            run = 1 + len(part) // _RUNS_A_ROUND
            runs = part[: len(part) - len(part) % run].reshape(-1, run)
            runs[:] = runs[random.permutation(len(runs))]

    def _full_round(self, size: int) -> int:
        """So that so many rows make whole stretches."""
        stretches = -(-size // (_ROUNDS_A_STRETCH * self.longest))
        return -(-size // (_ROUNDS_A_STRETCH * stretches))
