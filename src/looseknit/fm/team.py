"""The workers of a run, as the engine and the solvers see them."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from looseknit.errors import InputLostError
from looseknit.fm.kernels.compiling import Array

Item = TypeVar("Item")


class Team:
    """A worker alone. In a larger team, all must make the same calls in the same order."""

    rank, size = 0, 1

    def gather(self, value: Any) -> list[Any]:
        """Each worker's value, which must fit JSON."""
        return [value]

    def concatenate(self, array: Array) -> Array:
        return array

    def to_leader(self, rank: int, data: bytes) -> bytes:
        """That worker's data for the leader, and nothing for the others."""
        return data

    def total(self, numbers: Any) -> Any:
        """The sum of a float or of a short vector, which has the same bits on every worker."""
        return np.sum(self.gather(np.asarray(numbers, np.float64).tolist()), axis=0)

    def in_step(self, items: Iterable[Item], filler: Item) -> Iterator[Item]:
        """Own items, then `filler` until every worker has run out. Lost input stops them all."""
        remaining = iter(items)
        while True:
            try:
                item, lost = next(remaining, None), ""
            except InputLostError as error:
                item, lost = None, str(error)
            reports = self.gather([item is not None, lost])
            for _, lost in reports:
                if lost:
                    raise InputLostError(lost)
            if not any(has_item for has_item, _ in reports):
                return
            yield filler if item is None else item
