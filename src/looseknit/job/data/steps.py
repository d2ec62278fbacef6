"""Dealing a stream of examples to workers."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


class Steps:
    """Each step's examples are dealt out like cards, so together they are one process's batch.

    Nothing is repeated or, unless `drop_last`, dropped. A last step too short to give everyone two
    examples, which batch norm needs, is evened out with the one before.
    """

    def __init__(self, seats: int, batch_size: int, drop_last: bool = False) -> None:
        self.seats, self.size, self._drop_last = seats, seats * batch_size, drop_last

    def of(self, examples: Iterable[T]) -> Iterator[list[T]]:
        """Seat k's batch is `step[k::seats]`."""
        stream = iter(examples)
        step = list(islice(stream, self.size))
        while step and not (self._drop_last and len(step) < self.size):
            following = list(islice(stream, self.size))
            if 0 < len(following) < min(2 * self.seats, self.size) and not self._drop_last:
                half = (self.size + len(following)) // 2 // self.seats
                kept = max(half, math.ceil(len(following) / self.seats)) * self.seats
                step, following = step[:kept], step[kept:] + following
            yield step
            step = following

    def bounds(self, start: int, count: int) -> list[int]:
        """Where each step over `range(start, count)` begins, and where the last one ends."""
        plain = max((count - start) // self.size - 1, 0)
        bounds = list(range(start, start + plain * self.size + 1, self.size))
        return bounds + [step[-1] + 1 for step in self.of(range(bounds[-1], count))]
