"""Messages as one stream of numbered bytes, so that what a connection lost can be replayed."""

import struct
from collections import deque
from collections.abc import Callable, Container

import numpy as np
from numpy.typing import NDArray

from looseknit.cluster.transport.transport import MalformedError

Bytes = NDArray[np.uint8]
Allocate = Callable[[int], Bytes]

_HEADER = struct.Struct("<QQ")
"""Before each message: the key of its link, and its length."""


class OutStream:
    """It keeps every byte until the other end has acknowledged it."""

    def __init__(self) -> None:
        self.acknowledged = self.sent = 0
        """Positions in the stream. `sent` goes back for a replay."""
        self._furthest = 0
        self._queued: deque[tuple[int, memoryview]] = deque()
        self._unacknowledged: deque[memoryview] = deque()
        self._unsent: deque[memoryview] = deque()
        """The rest of the messages that have their place in the stream."""

    @property
    def is_empty(self) -> bool:
        return not (self._unacknowledged or self.has_unsent)

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent or self._queued)

    def write(self, key: int, message: memoryview) -> None:
        self._queued.append((key, message))

    def discard(self, keys: Container[int]) -> None:
        """Drop those links' messages, unless they have begun to leave."""
        self._queued = deque(each for each in self._queued if each[0] not in keys)

    def take(self, most: int) -> list[memoryview]:
        """The next bytes to send."""
        pieces = []
        while most and self.has_unsent:
            if not self._unsent:
                key, message = self._queued.popleft()
                self._unsent.extend([memoryview(_HEADER.pack(key, len(message))), message])
            pieces.append(piece := _pop_front(self._unsent, most))
            most, self.sent = most - len(piece), self.sent + len(piece)
        self._unacknowledged.extend(pieces)
        self._furthest = max(self._furthest, self.sent)
        return pieces

    def acknowledge(self, position: int) -> int:
        """Returns how many bytes are news."""
        if position > self._furthest:
            raise MalformedError("It acknowledges bytes that were never sent.")
        if position > self.sent:  # they had arrived after all
            self.take(position - self.sent)
        before = self.acknowledged
        while self.acknowledged < position:
            self.acknowledged += len(_pop_front(self._unacknowledged, position - self.acknowledged))
        return self.acknowledged - before

    def rewind(self) -> None:
        self._unsent.extendleft(reversed(self._unacknowledged))
        self._unacknowledged.clear()
        self.sent = self.acknowledged


class InStream:
    """Each message comes out once, whole and in order, however its bytes were lost or repeated."""

    def __init__(self, allocate: Allocate) -> None:
        self.received = 0
        self._allocate, self._header = allocate, np.empty(_HEADER.size, np.uint8)
        self._target, self._filled, self._key = self._header, 0, 0

    def read(self, position: int, data: memoryview) -> list[tuple[int, Bytes]]:
        """The messages that are now whole, with their keys. What follows a gap is dropped."""
        whole: list[tuple[int, Bytes]] = []
        data = data[self.received - position :] if position <= self.received else data[:0]
        self.received += len(data)
        while data:
            count = min(len(data), len(self._target) - self._filled)
            self._target.data[self._filled : self._filled + count] = data[:count]
            data, self._filled = data[count:], self._filled + count
            if self._filled < len(self._target):
                break
            if self._target is self._header:
                self._key, length = _HEADER.unpack(self._header.data)
                self._target, self._filled = self._allocate(length), 0
            else:
                whole.append((self._key, self._target))
                self._target, self._filled = self._header, 0
        return whole


def _pop_front(pieces: deque[memoryview], most: int) -> memoryview:
    piece = pieces.popleft()
    if len(piece) > most:
        pieces.appendleft(piece[most:])
    return piece[:most]
