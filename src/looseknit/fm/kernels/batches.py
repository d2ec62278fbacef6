"""Gathers a batch, and numbers its distinct features, so that the rest of a step stays in cache."""

from typing import Any, NamedTuple

import numpy as np

from looseknit.fm.kernels.compiling import Array, at, inlined, kernel, one_or
from looseknit.fm.kernels.memory import prefetch
from looseknit.fm.kernels.mixing import GOLDEN
from looseknit.fm.rows import Rows, room_for

_ROWS_AHEAD = 4
_PREFETCHED_BYTES = 512


class Batch(NamedTuple):
    """Room for one batch."""

    rows: Rows
    """Its keys are positions in `features`."""
    features: Array
    """The distinct keys of the source."""
    buckets: Array
    """A hash table of positions in `features`, from 1."""


def new_batch(rows: int, entries: int, key: Any) -> Batch:
    features = np.empty(entries + 1, key)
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
    rows, starts, filled, distinct = batch.rows, source.starts, 0, 0
    entries = 0
    for row in chosen:
        entries += starts[at(row + 1)] - starts[at(row)]
        prefetch(source.labels, row, 0)
    buckets = batch.buckets[: empty_for(entries, batch.buckets)]
    for i in range(len(chosen)):
        _prefetch_row(source, chosen[min(i + _ROWS_AHEAD, len(chosen) - 1)])
        row = chosen[i]
        first, length = starts[at(row)], starts[at(row + 1)] - starts[at(row)]
        for j in range(length):
            key = source.keys[at(first + j)]
            rows.keys[at(filled + j)], distinct = number(key, buckets, batch.features, distinct)
        if len(source.values):
            for j in range(length):
                rows.values[at(filled + j)] = source.values[at(first + j)]
        filled += length
        rows.labels[i], rows.weights[i] = source.labels[at(row)], one_or(source.weights, row)
        rows.starts[i + 1] = filled
    return filled, distinct


@inlined
def empty_for(entries: int, buckets: Array) -> int:
    """Empties as many buckets as those entries need, and returns how many that is."""
    size = 2
    while size < 2 * entries:
        size *= 2
    buckets[:size] = 0
    return size


@inlined
def number(key: Any, buckets: Array, features: Array, distinct: int) -> tuple[int, int]:
    """The key's position in `features`, where it is added if new, and how many there are then."""
    share = np.uint64(key) * GOLDEN >> np.uint64(32)
    bucket = int(np.int64(share * np.uint64(len(buckets)) >> np.uint64(32)))
    # Whether a key is new cannot be predicted, so only a collision branches.
    features[at(distinct)] = key
    while True:
        found = np.int64(buckets[at(bucket)])
        position = found - 1 if found else distinct
        if features[at(position)] == key:
            break
        bucket = (bucket + 1) & (len(buckets) - 1)
    buckets[at(bucket)] = position + 1
    return int(position), distinct + int(found == 0)


@inlined
def _prefetch_row(source: Rows, row: int) -> None:
    first = source.starts[at(row)]
    length = (source.starts[at(row + 1)] - first) * source.keys.itemsize
    for offset in range(0, min(length, _PREFETCHED_BYTES) + 64, 64):
        prefetch(source.keys, first, offset)
        if len(source.values):
            prefetch(source.values, first, offset)
