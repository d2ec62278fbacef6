"""Gathers a batch, and numbers its distinct features, so that the rest of a step stays in cache."""

from typing import NamedTuple

import numpy as np

from looseknit.fm.kernels.compiling import Array, at, inlined, kernel, one_or
from looseknit.fm.kernels.memory import prefetch
from looseknit.fm.kernels.mixing import GOLDEN
from looseknit.fm.rows import Rows, room_for

_ROWS_AHEAD = 16
_PREFETCHED_BYTES = 512
_EMPTY = 0xFFFFFFFF


class Batch(NamedTuple):
    """Room for one batch."""

    rows: Rows
    """Its keys are positions in `features`."""
    features: Array
    """The distinct keys of the source."""
    buckets: Array
    """A hash table of positions in `features`."""


def new_batch(rows: int, entries: int) -> Batch:
    features = np.empty(entries, np.uint32)
    return Batch(room_for(rows, entries, np.uint32), features, new_buckets(entries))


def new_buckets(entries: int) -> Array:
    return np.empty(4 << entries.bit_length(), np.uint32)


@kernel
def most_entries(starts: Array, order: Array, batch_size: int) -> int:
    """Of any batch, when the rows in `order` are taken `batch_size` at a time."""
    most = 0
    for first in range(0, len(order), batch_size):
        entries = 0
        for row in order[first : first + batch_size]:
            entries += starts[at(row + 1)] - starts[at(row)]
        most = max(most, entries)
    return most


@kernel
def gather(source: Rows, chosen: Array, batch: Batch) -> tuple[int, int]:
    """Returns how many entries and how many distinct features the chosen rows have."""
    rows, starts, filled = batch.rows, source.starts, 0
    for i in range(len(chosen)):
        prefetch_rows(source, chosen, i)
        row = chosen[i]
        first, length = starts[at(row)], starts[at(row + 1)] - starts[at(row)]
        for j in range(length):
            batch.features[at(filled + j)] = source.keys[at(first + j)]
        if len(source.values):
            for j in range(length):
                rows.values[at(filled + j)] = source.values[at(first + j)]
        filled += length
        rows.labels[i], rows.weights[i] = source.labels[at(row)], one_or(source.weights, row)
        rows.starts[i + 1] = filled
    return filled, keep_distinct(batch.features[:filled], batch.buckets, rows.keys)


@kernel
def keep_distinct(keys: Array, buckets: Array, places: Array) -> int:
    """Moves the distinct keys to the front, and returns their count. Sets where each key went."""
    size, shift, distinct = 2, 63, 0
    while size < 2 * len(keys):
        size, shift = 2 * size, shift - 1
    buckets[:size] = _EMPTY
    for i in range(len(keys)):  # by itself, this loop is vectorised
        places[i] = np.uint64(keys[i]) * GOLDEN >> np.uint64(shift)
    for i in range(len(keys)):
        key, bucket = keys[i], np.int64(places[i])
        # Whether a key is new cannot be predicted, so only a collision branches. At an empty
        # bucket, the key is compared with itself.
        while keys[at(min(np.int64(buckets[at(bucket)]), i))] != key:
            bucket = (bucket + 1) & (size - 1)
        found = int(np.int64(buckets[at(bucket)]))
        keys[at(distinct)] = key
        buckets[at(bucket)] = places[i] = min(found, distinct)
        distinct += (found + 1) >> 32  # 1 if it was empty
    return distinct


@inlined
def prefetch_rows(source: Rows, chosen: Array, i: int) -> None:
    """Those that come some way after `chosen[i]`."""
    prefetch(source.starts, chosen[min(i + 2 * _ROWS_AHEAD, len(chosen) - 1)], 0)
    row = chosen[min(i + _ROWS_AHEAD, len(chosen) - 1)]
    prefetch(source.labels, row, 0)
    first = source.starts[at(row)]
    length = (source.starts[at(row + 1)] - first) * source.keys.itemsize
    for offset in range(0, min(length, _PREFETCHED_BYTES) + 64, 64):
        prefetch(source.keys, first, offset)
        if len(source.values):
            prefetch(source.values, first, offset)
