"""One end of the traffic between two processes, with no clock or socket.

A packet may be a probe, which the other end answers at once. An answer proves that the path works
both ways, times it, and says whether anything that was sent before the probe is missing.
"""

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from looseknit.cluster.transport.stream import Allocate, Bytes, InStream, OutStream
from looseknit.cluster.transport.transport import Pieces
from looseknit.cluster.transport.window import Window

PROBE, ANSWER, MISSING, DATA_LANE = 1, 2, 4, 8
_HEADER = struct.Struct("<BHd4Q")


class Lane(IntEnum):
    """Each has its own stream, so that a heartbeat never waits for a model to cross."""

    CONTROL = 0
    DATA = 1


class Packet(NamedTuple):
    flags: int
    replays: int
    """How often the prober had replayed. A gap from before the last time is old news."""
    time: float
    """When the probe left, by its sender's clock."""
    received: tuple[int, ...]
    sent: tuple[int, ...]
    """Where each stream stands, with this packet's data."""
    data: memoryview

    @classmethod
    def parse(cls, packet: memoryview) -> "Packet":
        flags, replays, time, *positions = _HEADER.unpack_from(packet)
        received, sent = tuple(positions[:2]), tuple(positions[2:])
        return cls(flags, replays, time, received, sent, packet[_HEADER.size :])


class Channel:
    def __init__(self, allocate: Allocate) -> None:
        self.outgoing = (OutStream(), OutStream())
        self.incoming = (InStream(allocate), InStream(allocate))
        self.window = Window()
        self._replays = self._unprobed = self._untimed = 0

    @property
    def is_empty(self) -> bool:
        return self.outgoing[0].is_empty and self.outgoing[1].is_empty

    def packets(self, now: float) -> Iterator[tuple[Pieces, bool]]:
        """As many as the window allows, and whether each is a probe."""
        window = self.window
        for lane, stream in enumerate(self.outgoing):
            while stream.has_unsent and stream.sent - stream.acknowledged < window.size:
                pieces = stream.take(window.packet_size)
                self._unprobed += sum(map(len, pieces))
                probes = lane == Lane.CONTROL or self._unprobed >= window.packet_size
                self._unprobed *= not probes
                header = self._header(PROBE * probes | DATA_LANE * lane, self._replays, now)
                yield [header, *pieces], probes
        window.was_full = self.outgoing[0].has_unsent or self.outgoing[1].has_unsent

    def probe(self, now: float, behind_data: bool) -> Pieces:
        """One that takes another path than the data would see a gap where there is none."""
        return [self._header(PROBE, self._replays, now, behind_data)]

    def receive(self, packet: Packet) -> list[tuple[int, Bytes]]:
        """Returns the messages that are now whole, with the keys of their links."""
        self._untimed += sum(map(OutStream.acknowledge, self.outgoing, packet.received))
        if not packet.data:
            return []
        lane = bool(packet.flags & DATA_LANE)
        return self.incoming[lane].read(packet.sent[lane] - len(packet.data), packet.data)

    def answer(self, probe: Packet) -> Pieces:
        missing = any(s.received < sent for s, sent in zip(self.incoming, probe.sent, strict=True))
        return [self._header(ANSWER | MISSING * missing, probe.replays, probe.time)]

    def note_answer(self, answer: Packet, now: float) -> None:
        """To a probe that took the data's path."""
        if answer.replays == self._replays:
            self.window.update(now - answer.time, self._untimed)
            self._untimed = 0
            if answer.flags & MISSING:
                self.replay()

    def replay(self) -> None:
        self._replays = (self._replays + 1) % (1 << 16)
        for stream in self.outgoing:
            stream.rewind()

    def _header(self, flags: int, replays: int, time: float, with_sent: bool = True) -> bytes:
        (control, data), (control_in, data_in) = self.outgoing, self.incoming
        sent = (control.sent, data.sent) if with_sent else (0, 0)
        return _HEADER.pack(flags, replays, time, control_in.received, data_in.received, *sent)
