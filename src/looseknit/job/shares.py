"""Dealing a stream of examples to workers."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Share:
    """Each step's examples are dealt out like cards, so together they are one process's batch.

    Nothing is repeated or, unless `drop_last`, dropped. A last step too short to give everyone two
    examples, which batch norm needs, is evened out with the one before.
    """

    rank: int
    size: int
    batch_size: int
    drop_last: bool = False

    def batches(self, examples: Iterable[T]) -> Iterator[list[T]]:
        whole, stream = self.batch_size * self.size, iter(examples)
        step = list(islice(stream, whole))
        while step and not (self.drop_last and len(step) < whole):
            following = list(islice(stream, whole))
            if 0 < len(following) < min(2 * self.size, whole) and not self.drop_last:
                half = (whole + len(following)) // 2 // self.size
                kept = max(half, math.ceil(len(following) / self.size)) * self.size
                step, following = step[:kept], step[kept:] + following
            if batch := step[self.rank :: self.size]:
                yield batch
            step = following

    def count(self, examples: int) -> int:
        """How many batches this worker gets."""
        whole = self.batch_size * self.size
        plain_steps = max(examples // whole - 1, 0)
        return plain_steps + sum(1 for _ in self.batches(range(examples - plain_steps * whole)))
