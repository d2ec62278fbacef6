"""Sparse rows, as every part of the engine passes them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from looseknit.fm.kernels.compiling import Array, at, kernel
from looseknit.fm.kernels.mixing import GOLDEN, mix

ALL_ONES = np.empty(0, np.float32)
"""Stands for values or weights that are all 1."""

_LAYOUT = ("starts", "keys", "labels", "weights", "values")  # the widest first, for alignment


class Rows(NamedTuple):
    labels: Array
    """float32. NaN marks a bad row."""
    weights: Array
    """float32, or `ALL_ONES`."""
    starts: Array
    """int64. Row r has the entries from `starts[r]` to `starts[r + 1]`."""
    keys: Array
    """An entry's feature: its uint64 id, or a uint32 that stands for it."""
    values: Array
    """float32, or `ALL_ONES`."""

    @property
    def size(self) -> int:
        return len(self.labels)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)

    def all_weights(self) -> Array:
        return _or_ones(self.weights, self.size)

    def all_values(self) -> Array:
        return _or_ones(self.values, len(self.keys))

    def take(self, chosen: Array) -> "Rows":
        """A copy of the rows with those numbers."""
        starts = np.zeros(len(chosen) + 1, np.int64)
        np.cumsum(self.starts[chosen + 1] - self.starts[chosen], out=starts[1:])

        def entries(array: Array) -> Array:
            out = np.empty(starts[-1] if len(array) else 0, array.dtype)
            if len(out):
                _copy_entries(array, self.starts, chosen, out)
            return out

        weights = self.weights[chosen] if len(self.weights) else ALL_ONES
        return Rows(self.labels[chosen], weights, starts, entries(self.keys), entries(self.values))

    def where(self, wanted: Array) -> "Rows":
        return self if wanted.all() else self.take(np.flatnonzero(wanted))

    def as_bytes(self) -> Array:
        """The arrays' lengths, and then the arrays. Keys must be ids."""
        arrays = [getattr(self, name) for name in _LAYOUT]
        lengths = np.array([len(array) for array in arrays], np.int64)
        return np.concatenate([array.view(np.uint8) for array in (lengths, *arrays)])

    @staticmethod
    def from_bytes(data: Array) -> "Rows":
        arrays, start = {}, 8 * len(_LAYOUT)
        for name, length in zip(_LAYOUT, data[:start].view(np.int64), strict=True):
            arrays[name] = np.frombuffer(data, getattr(no_rows(), name).dtype, length, start)
            start += arrays[name].nbytes
        return Rows(**arrays)

    def digest(self) -> int:
        """Of the content. Digests of parts add up, modulo 2**64, in any order."""
        bits = (array.view(np.uint32) for array in (self.labels, self.weights, self.values))
        return int(_digest(self.starts, self.keys, *bits))


def no_rows(key: type = np.uint64) -> Rows:
    return Rows(ALL_ONES, ALL_ONES, np.zeros(1, np.int64), np.empty(0, key), ALL_ONES)


def room_for(rows: int, entries: int, key: type = np.uint64) -> Rows:
    """For a kernel to fill."""
    labels, weights, values = (np.empty(size, np.float32) for size in (rows, rows, entries))
    return Rows(labels, weights, np.zeros(rows + 1, np.int64), np.empty(entries, key), values)


def joined(parts: Sequence[Rows]) -> Rows:
    labels, weights, starts, keys, values = zip(*parts, strict=True)
    ends = np.cumsum(np.concatenate([[0], *map(np.diff, starts)]))
    return Rows(
        np.concatenate(labels),
        np.concatenate([p.all_weights() for p in parts]) if any(map(len, weights)) else ALL_ONES,
        ends,
        np.concatenate(keys),
        np.concatenate([p.all_values() for p in parts]) if any(map(len, values)) else ALL_ONES,
    )


def unless_ones(array: Array) -> Array:
    return array if (array != 1).any() else ALL_ONES


def _or_ones(array: Array, size: int) -> Array:
    return array if len(array) else np.ones(size, np.float32)


@kernel
def _copy_entries(array: Array, starts: Array, chosen: Array, out: Array) -> None:
    filled = 0
    for row in chosen:
        first, length = starts[row], starts[row + 1] - starts[row]
        for i in range(length):
            out[at(filled + i)] = array[at(first + i)]
        filled += length


@kernel
def _digest(starts: Array, keys: Array, labels: Array, weights: Array, values: Array) -> Any:
    one, whole = np.uint32(0x3F800000), np.uint64(0)
    for row in range(len(labels)):
        weight = weights[row] if len(weights) else one
        part = np.uint64(labels[row]) << np.uint64(32) | np.uint64(weight)
        for entry in range(starts[row], starts[row + 1]):
            value = values[at(entry)] if len(values) else one
            term = (keys[at(entry)] + (np.uint64(value) << np.uint64(20))) * GOLDEN
            part += term ^ (term >> np.uint64(29))
        whole += mix(part)
    return whole
