"""Numbers 64-bit ids from 1, in the order that they first come."""

import secrets
from typing import Any

import numpy as np

from looseknit.errors import UsageError
from looseknit.fm.kernels.compiling import Array, at, inlined, kernel
from looseknit.fm.kernels.memory import prefetch
from looseknit.fm.kernels.mixing import GOLDEN

UNKNOWN = 0
"""The slot of every id that was never added."""

_MOST_SLOTS = 1 << 31
_PIECE = 1 << 16
_AHEAD = 32


class Index:
    """Open addressing, at most half full. A bucket holds a slot, and the slot leads to the id."""

    def __init__(self) -> None:
        self.size = 1
        """Slots in use, with `UNKNOWN`."""
        self._ids, self._buckets = np.zeros(1, np.uint64), np.zeros(2, np.uint32)
        # No file can be made to collide on purpose, and no result depends on it.
        self._salt = np.uint64(secrets.randbits(64))

    @property
    def ids(self) -> Array:
        """By slot."""
        return self._ids[: self.size]

    def add(self, ids: Array) -> Array:
        """Their slots."""
        slots = np.empty(len(ids), np.uint32)
        for first in range(0, len(ids), _PIECE):
            piece = slice(first, first + _PIECE)
            self._reserve(self.size + len(ids[piece]))
            self.size = self._look_up(ids[piece], slots[piece], self.size)
        return slots

    def find(self, ids: Array) -> Array:
        """Their slots, or `UNKNOWN`. Any number of threads may call it."""
        slots = np.empty(len(ids), np.uint32)
        self._look_up(ids, slots, next_slot=UNKNOWN)
        return slots

    def _look_up(self, ids: Array, slots: Array, next_slot: int) -> int:
        return _look_up(self._buckets, self._ids, self._salt, ids, slots, next_slot)

    def _reserve(self, size: int) -> None:
        if size > _MOST_SLOTS:
            raise UsageError("One worker holds at most 2**31 features. Raise --workers.")
        if size > len(self._ids):
            known, capacity = self.ids, 1 << (size - 1).bit_length()
            self._ids = np.zeros(capacity, np.uint64)
            self._buckets = np.zeros(2 * capacity, np.uint32)
            self._look_up(known[1:], np.empty(len(known) - 1, np.uint32), next_slot=1)


@inlined
def _home(key: Any, salt: Any, buckets: int) -> int:
    """Where to begin looking, among a power of two of buckets."""
    spread = (np.uint64(key) ^ salt) * GOLDEN
    spread = (spread ^ (spread >> np.uint64(32))) * GOLDEN
    return int(np.int64(spread >> np.uint64(32))) & (buckets - 1)


@kernel
def _look_up(
    buckets: Array, known: Array, salt: Any, ids: Array, slots: Array, next_slot: int
) -> int:
    """New ids get `next_slot` and on, unless that is `UNKNOWN`. Returns the next one free."""
    size, last = len(buckets), len(ids) - 1
    for i in range(len(ids)):  # by itself, this loop is vectorised
        slots[i] = _home(ids[i], salt, size)
    for i in range(len(ids)):
        prefetch(buckets, slots[at(min(i + 2 * _AHEAD, last))], 0)
        prefetch(known, buckets[slots[at(min(i + _AHEAD, last))]], 0)
        bucket = np.int64(slots[i])
        slot = buckets[at(bucket)]
        while slot != UNKNOWN and known[slot] != ids[i]:
            bucket = (bucket + 1) & (size - 1)
            slot = buckets[at(bucket)]
        if slot == UNKNOWN and next_slot != UNKNOWN:
            slot = np.uint32(next_slot)
            buckets[at(bucket)], known[slot] = slot, ids[i]
            next_slot += 1
        slots[i] = slot
    return next_slot
