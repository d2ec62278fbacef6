"""Blocks of rows, joined as they come."""

import contextlib
import mmap
from collections import deque

import numpy as np

from looseknit.fm.kernels.compiling import Array
from looseknit.fm.rows import Rows, no_rows

_LARGEST_SEGMENT = 256 << 20
_WORTH_HUGE_PAGES = 32 << 20


class RowBuffer:
    def __init__(self, key: type, segment_bytes: float) -> None:
        """A segment takes memory only as it is written. Joining several takes that of one more."""
        segment = int(min(segment_bytes, _LARGEST_SEGMENT))
        self._columns = [_Column(array.dtype, segment) for array in no_rows(key)]
        self._columns[2].extend(np.zeros(1, np.int64))

    @property
    def size(self) -> int:
        return self._columns[0].size

    @property
    def nbytes(self) -> int:
        return sum(column.size * column.kind.itemsize for column in self._columns)

    def add(self, rows: Rows) -> None:
        labels, weights, starts, keys, values = self._columns
        if len(rows.weights) or weights.size:
            weights.extend_from(labels.size, rows.all_weights())
        if len(rows.values) or values.size:
            values.extend_from(keys.size, rows.all_values())
        starts.extend(rows.starts[1:] + keys.size)
        labels.extend(rows.labels)
        keys.extend(rows.keys)

    def finish(self) -> Rows:
        """Nothing can be added after."""
        return Rows(*(column.joined() for column in self._columns))


class _Column:
    def __init__(self, kind: np.dtype, segment_bytes: int) -> None:
        self.kind, self.size, self._length = kind, 0, 1 + segment_bytes // kind.itemsize
        self._segments: deque[Array] = deque()

    def extend(self, more: Array) -> None:
        while len(more):
            if (start := self.size % self._length) == 0:
                self._segments.append(_mapped(self._length, self.kind))
            part, more = more[: self._length - start], more[self._length - start :]
            self._segments[-1][start : start + len(part)] = part
            self.size += len(part)

    def extend_from(self, start: int, more: Array) -> None:
        """Blocks before it that gave nothing had all ones."""
        self.extend(np.broadcast_to(np.float32(1), start - self.size))
        self.extend(more)

    def joined(self) -> Array:
        """Each segment is freed once it is copied, so memory never holds the rows twice."""
        if len(self._segments) == 1:
            return self._segments.pop()[: self.size]
        whole = np.empty(self.size, self.kind)
        for first in range(0, self.size, self._length):
            whole[first : first + self._length] = self._segments.popleft()[: self.size - first]
        return whole


def _mapped(length: int, kind: np.dtype) -> Array:
    """It goes back to the system when freed, which malloc's memory may not."""
    pages = mmap.mmap(-1, length * kind.itemsize, flags=mmap.MAP_PRIVATE)
    if len(pages) >= _WORTH_HUGE_PAGES:
        with contextlib.suppress(AttributeError, OSError):  # not every system has them
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, kind)
