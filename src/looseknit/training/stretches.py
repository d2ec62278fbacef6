"""A run of so many steps, as stretches that the job takes for its epochs."""

from dataclasses import dataclass
from typing import Any

from looseknit.job.data.batches import hash_of
from looseknit.tasks.task import Examples

_STRETCHES = 10
_FEISTEL_ROUNDS = 4


def stretch_ends(steps: int, val_every: int | None) -> list[int]:
    """The steps that end in a barrier: each tenth of the run, and each validation."""
    tenths = {steps * number // _STRETCHES for number in range(1, _STRETCHES + 1)}
    return sorted(tenths.union(range(0, steps, val_every or steps)) - {0})


@dataclass
class Stretch:
    """Some places in an endless row of passes over the examples, each in its own random order."""

    examples: Examples
    places: range
    seed: int

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        number, place = divmod(self.places[index], len(self.examples))
        return self.examples[shuffled(place, len(self.examples), hash_of(self.seed, number))]


def shuffled(place: int, count: int, seed: int) -> int:
    """A random permutation of `range(count)` that takes no memory, however large the count.

    A Feistel network permutes a range of 4^k, and is applied again until it lands inside ours.
    """
    bits = ((count - 1).bit_length() + 1) // 2
    while True:
        left, right = divmod(place, 1 << bits)
        for round in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ hash_of(seed, round, right) % (1 << bits)
        if (place := left << bits | right) < count:
            return place
