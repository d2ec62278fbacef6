"""Blocks of rows, joined as they come."""

import numpy as np

from looseknit.fm.kernels.compiling import Array
from looseknit.fm.rows import Rows, no_rows

_GROWTH = 1.25


class Pile:
    """Its arrays grow in place, so memory never holds the rows twice."""

    def __init__(self, key: type) -> None:
        self._arrays = Rows(*(array.copy() for array in no_rows(key)))
        self._size = self._entries = self.nbytes = 0

    def add(self, rows: Rows) -> None:
        arrays, size, entries = self._arrays, self._size, self._entries
        _put(arrays.labels, size, rows.labels)
        _put(arrays.starts, size + 1, rows.starts[1:] + entries)
        _put(arrays.keys, entries, rows.keys)
        _put_or_ones(arrays.weights, size, rows.weights, rows.size)
        _put_or_ones(arrays.values, entries, rows.values, len(rows.keys))
        self._size, self._entries = size + rows.size, entries + len(rows.keys)
        self.nbytes = sum(array.nbytes for array in arrays)

    def finish(self) -> Rows:
        """Nothing can be added after."""
        size, entries = self._size, self._entries
        for array, length in zip(
            self._arrays, (size, size, size + 1, entries, entries), strict=True
        ):
            array.resize(min(length, len(array)), refcheck=False)
        return self._arrays


def _put(array: Array, start: int, more: Array) -> None:
    if (end := start + len(more)) > len(array):
        array.resize(max(end, int(_GROWTH * len(array))), refcheck=False)
    array[start:end] = more


def _put_or_ones(array: Array, start: int, more: Array, count: int) -> None:
    if len(more) and not len(array):
        _put(array, 0, np.broadcast_to(np.float32(1), start))
    if len(more) or len(array):
        _put(array, start, more if len(more) else np.broadcast_to(np.float32(1), count))
