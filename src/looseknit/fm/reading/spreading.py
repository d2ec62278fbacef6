"""Choosing a few of many files or chunks."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

import numpy as np

from looseknit.files.cells import Table, TablePart

_Item = TypeVar("_Item")

PASSED_PER_PART = 8
"""Where a file can only be read in order: how many parts may be read for each that is wanted."""


class SampledTable(Table, Protocol):
    def spread_parts(self, header: bool, most: int) -> Iterator[TablePart]:
        """Some from all over the table, in order, and the same each time."""
        ...


def spread(items: Sequence[_Item], most: int) -> list[_Item]:
    """Evenly, from the first to the last."""
    return [items[round(at)] for at in np.linspace(0, len(items) - 1, min(most, len(items)))]


def spread_stream(items: Iterable[_Item], most: int) -> list[_Item]:
    """Of an unknown number, with no more than twice `most` in memory."""
    kept: list[_Item] = []
    stride = 1
    for number, item in enumerate(items):
        if number % stride == 0:
            kept.append(item)
        if len(kept) > 2 * most:
            kept, stride = kept[::2], 2 * stride
    return spread(kept, most)
