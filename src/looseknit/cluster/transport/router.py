"""Gets every message to its process, once and in order, for as long as both live.

A path that stops answering is dialed anew. Meanwhile its traffic goes through a third worker.
"""

import math
import struct
import zlib
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Protocol

from looseknit.cluster.runtime import Clock
from looseknit.cluster.transport.channel import ANSWER, PROBE, Channel, Lane, Packet
from looseknit.cluster.transport.stream import Allocate, Bytes
from looseknit.cluster.transport.transport import MalformedError, Pieces, Transport
from looseknit.cluster.transport.window import Window

DIRECT = ""
_STRAIGHT, _TO_RELAY, _FROM_RELAY = range(3)
_RELAYS_TRIED = 2  # at each tick
_RECENT = 4  # ticks
_OF_DECODING = (ValueError, LookupError, TypeError, MemoryError, struct.error, zlib.error)


class Listener(Protocol):
    def on_message(self, sender: str, key: int, message: Bytes) -> None: ...

    def on_answer(self, address: str, asked_at: float) -> None:
        """There was a path that worked both ways."""

    def on_end(self, address: str) -> None: ...


@dataclass
class Peer:
    channel: Channel
    route: str = DIRECT
    """The worker through which its traffic goes."""
    came_by: str = DIRECT
    came_at: float = -math.inf
    """The route and the time of its last packet."""
    probed_at: float = -math.inf
    answered_at: float = -math.inf
    unanswered_since: float = math.inf
    """All three on that route."""


class Router:
    def __init__(
        self,
        transport: Transport,
        clock: Clock,
        listener: Listener,
        allocate: Allocate,
        period: float,
    ) -> None:
        """`period` is the time between two calls of `tick`."""
        self.peers: dict[str, Peer] = {}
        self._transport, self._now, self._listener = transport, clock.monotonic, listener
        self._allocate, self._period = allocate, period
        self._ended: set[str] = set()
        self._turn = 0

    def send(self, address: str, lane: Lane, key: int, message: memoryview) -> None:
        if address not in self._ended:
            self._peer(address).channel.outgoing[lane].write(key, message)
            self._flush(address)

    def discard(self, address: str, keys: Container[int]) -> None:
        if address in self.peers:
            self.peers[address].channel.outgoing[Lane.DATA].discard(keys)

    def route_to(self, address: str) -> str:
        return self.peers[address].route if address in self.peers else DIRECT

    def stalled_for(self, address: str) -> float:
        peer = self.peers.get(address)
        return self._now() - peer.unanswered_since if peer and self.is_stalled(address) else 0

    def is_stalled(self, address: str) -> bool:
        if (peer := self.peers.get(address)) is None:
            return False
        allowed = 1.5 * self._period + 2 * peer.channel.window.round_trip
        return self._now() - peer.unanswered_since > allowed

    def tick(self, watched: Iterable[str], wanted: Container[str]) -> None:
        """Probe those `watched`, and any with bytes outstanding that is `wanted` or still heard."""
        now, relays = self._now(), None
        owed = (
            address
            for address, peer in self.peers.items()
            if not peer.channel.is_empty
            and (address in wanted or now - peer.came_at < _RECENT * self._period)
        )
        for address in sorted({*watched, *owed} - self._ended):
            peer, stalled = self._peer(address), self.is_stalled(address)
            if now - peer.probed_at > self._period / 2:
                self._probe(address)
            if stalled or peer.route:
                self._transport.reconnect(address)
            others = {DIRECT}
            if stalled:
                peer.channel.window.close_down()
                relays = self._relays() if relays is None else relays
                others |= {peer.came_by, *relays}
            for route in sorted(others - {peer.route, address}):
                self._send(address, route, peer.channel.probe(now, behind_data=False))

    def on_packet(self, sender: str, packet: memoryview) -> None:
        try:
            self._unwrap(sender, packet)
        except _OF_DECODING as error:
            raise MalformedError(error) from error

    def _unwrap(self, sender: str, packet: memoryview) -> None:
        if packet[0] == _STRAIGHT:
            return self._receive(sender, DIRECT, Packet.parse(packet[1:]))
        if not self._transport.may_relay:
            raise MalformedError("It claims to be another's.")
        other, packet_itself = str(packet[2 : 2 + packet[1]], "ascii"), packet[2 + packet[1] :]
        if packet[0] == _FROM_RELAY:
            self._receive(other, sender, Packet.parse(packet_itself))
        elif other not in self._ended:
            self._transport.send(other, [_envelope(_FROM_RELAY, sender), packet_itself])

    def on_reset(self, address: str) -> None:
        peer = self.peers.get(address)
        if peer and not peer.channel.is_empty:
            self._probe(address)

    def on_end(self, address: str) -> None:
        self._ended.add(address)
        self.peers.pop(address, None)
        self._listener.on_end(address)

    def _receive(self, sender: str, route: str, packet: Packet) -> None:
        if sender in self._ended:
            return
        peer = self._peer(sender)
        peer.came_by, peer.came_at, messages = route, self._now(), peer.channel.receive(packet)
        if packet.flags & PROBE:
            self._send(sender, route, peer.channel.answer(packet))
        if packet.flags & ANSWER:
            self._note_answer(sender, route, packet)
        self._flush(sender)
        for key, message in messages:
            self._listener.on_message(sender, key, message)
        if packet.flags & ANSWER:
            self._listener.on_answer(sender, packet.time)

    def _note_answer(self, sender: str, route: str, answer: Packet) -> None:
        peer, now = self.peers[sender], self._now()
        if route != peer.route and (route == DIRECT or self.is_stalled(sender)):
            peer.route = route
            peer.channel.window = Window()
            peer.channel.replay()
        if route == peer.route:
            peer.answered_at, peer.unanswered_since = now, math.inf
            peer.channel.note_answer(answer, now)

    def _probe(self, address: str) -> None:
        probe = self.peers[address].channel.probe(self._now(), behind_data=True)
        self._send_on_route(address, probe, is_probe=True)

    def _relays(self) -> list[str]:
        """A few of those that answer directly, and others at the next tick."""
        since = self._now() - _RECENT * self._period if self._transport.may_relay else math.inf
        good = [a for a, p in self.peers.items() if not p.route and p.answered_at > since]
        self._turn += _RELAYS_TRIED
        return [good[(self._turn + i) % len(good)] for i in range(_RELAYS_TRIED) if good]

    def _flush(self, address: str) -> None:
        for packet, is_probe in self.peers[address].channel.packets(self._now()):
            self._send_on_route(address, packet, is_probe)

    def _send_on_route(self, address: str, packet: Pieces, is_probe: bool) -> None:
        peer = self.peers[address]
        if is_probe:
            peer.probed_at = self._now()
            peer.unanswered_since = min(peer.unanswered_since, peer.probed_at)
        self._send(address, peer.route, packet)

    def _send(self, address: str, route: str, packet: Pieces) -> None:
        envelope = _envelope(_TO_RELAY, address) if route else bytes([_STRAIGHT])
        self._transport.send(route or address, [envelope, *packet])

    def _peer(self, address: str) -> Peer:
        if address not in self.peers:
            self.peers[address] = Peer(Channel(self._allocate))
        return self.peers[address]


def _envelope(kind: int, address: str) -> bytes:
    return bytes([kind, len(address)]) + address.encode()
