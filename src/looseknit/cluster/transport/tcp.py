"""Packets over TCP, with one listening port for each worker.

A connection carries packets one way, from the worker that made it. That end thus has nothing
unread, so when its process dies the system closes the connection, and does not reset it. A firewall
can refuse connections as a dead process does, but it closes none in good order.
"""

import asyncio
import logging
import math
import socket
import struct
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from looseknit.cluster.addresses import family_of, listen
from looseknit.cluster.descriptors import shortage_behind
from looseknit.cluster.transport.forks import hide_from_forks
from looseknit.cluster.transport.transport import Pieces, Receiver

log = logging.getLogger(__name__)

_LENGTH = struct.Struct("<I")
_LONGEST_PACKET = 2 << 20
_LONGEST_HELLO = 512
_FIRST_BUFFER = 1 << 16
_DIALING_SECONDS = 6.0
# TCP's own retries back off to minutes, so new attempts are made beside one that is under way.
_BETWEEN_ATTEMPTS = 0.9
_BETWEEN_FAILURES = 0.02
_TRIAL_SECONDS = 3.0  # for which a new connection is not replaced


@dataclass
class _Outgoing:
    connection: asyncio.Transport | None = None
    connected_at: float = -math.inf
    dialed_at: float = -math.inf
    attempts: set["asyncio.Task[None]"] = field(default_factory=set)
    waiting: list[bytes] = field(default_factory=list)


class TcpTransport:
    may_relay, is_online = True, True

    def __init__(
        self,
        host: str,
        loop: asyncio.AbstractEventLoop,
        who: str = "This worker",
        on_refusal: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.refusal, self._who, self._on_refusal = "", who, on_refusal
        self._listener, self._host, self._loop = listen(host, 0), host, loop
        hide_from_forks(self._listener)
        self.address = f"{uuid.uuid4().hex[:12]}@{host}:{self._listener.getsockname()[1]}"
        self._outgoing: dict[str, _Outgoing] = {}
        self._incoming: dict[asyncio.Transport, str] = {}
        self._answers: set[asyncio.Task[Any]] = set()
        self._hung_up: set[str] = set()
        """Those that have closed their last connection in good order."""
        self._last_end_on: dict[str, float] = {}
        """By host."""
        self._closed = False

    def start(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._listener.setblocking(False)
        self._listener.listen(socket.SOMAXCONN)
        self._listen()

    def send(self, address: str, packet: Pieces) -> None:
        peer = self._outgoing.setdefault(address, _Outgoing())
        if peer.connection is None:
            peer.waiting.append(_framed(packet))
            self._dial(address, both_ways=False)
        elif not peer.connection.is_closing():
            peer.connection.write(_framed(packet))

    def reconnect(self, address: str) -> None:
        self._replace(address, both_ways=True)

    def close(self) -> None:
        if not self._closed:
            self._loop.remove_reader(self._listener)
            self._listener.close()
        self._closed = True
        for connection in [*self._incoming, *(p.connection for p in self._outgoing.values())]:
            if connection:
                connection.abort()

    def _listen(self) -> None:
        if not self._closed:
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        """asyncio's own server would only log that it has no descriptor for a caller."""
        try:
            call, _ = self._listener.accept()
        except OSError as error:
            self._note_shortage(error)
            self._loop.remove_reader(self._listener)
            self._loop.call_later(_BETWEEN_FAILURES, self._listen)
            return
        hide_from_forks(call)
        answer = self._loop.connect_accepted_socket(lambda: _Reader(self), call)
        self._answers.add(task := self._loop.create_task(answer))
        task.add_done_callback(self._answers.discard)

    def _replace(self, address: str, both_ways: bool) -> None:
        peer = self._outgoing.setdefault(address, _Outgoing())
        if self._loop.time() - peer.connected_at > _TRIAL_SECONDS:
            self._dial(address, both_ways)

    def _dial(self, address: str, both_ways: bool) -> None:
        peer, now = self._outgoing[address], self._loop.time()
        if not self._closed and (not peer.attempts or now - peer.dialed_at > _BETWEEN_ATTEMPTS):
            delay = max(peer.dialed_at + _BETWEEN_FAILURES - now, 0)
            attempt = self._loop.create_task(self._connect(address, both_ways, delay))
            peer.dialed_at = now + delay
            peer.attempts.add(attempt)
            attempt.add_done_callback(peer.attempts.discard)

    async def _connect(self, address: str, both_ways: bool, delay: float) -> None:
        peer, (host, _, port) = self._outgoing[address], address.partition("@")[2].rpartition(":")
        await asyncio.sleep(delay)
        try:
            plug = socket.socket(family_of(host), socket.SOCK_STREAM, socket.IPPROTO_TCP)
        except OSError as error:
            peer.waiting.clear()
            return self._note_shortage(error)
        hide_from_forks(plug)
        try:
            plug.setblocking(False)
            async with asyncio.timeout(_DIALING_SECONDS):
                await self._loop.sock_connect(plug, (host, int(port)))
            connection, _ = await self._loop.create_connection(
                lambda: _Writer(self, address), sock=plug
            )
        except BaseException as error:
            plug.close()
            if not isinstance(error, OSError):
                raise
            peer.waiting.clear()
            if isinstance(error, ConnectionRefusedError):
                self._note_refusal(address, host)
            return
        for attempt in peer.attempts - {asyncio.current_task()}:
            attempt.cancel()
        old, peer.connection, peer.connected_at = peer.connection, connection, self._loop.time()
        if old:
            old.close()
        hello = f"{self.address} {address} {both_ways:d}".encode()
        connection.write(b"".join([_framed([hello]), *peer.waiting]))
        peer.waiting.clear()

    def _note_shortage(self, error: OSError) -> None:
        """Unable to connect, a worker would take the others for lost, and train on alone."""
        if not self.refusal and (shortage := shortage_behind(error)):
            self.refusal = f"{self._who} {shortage}"
            log.error("%s", self.refusal)
            self._on_refusal(self.refusal)

    def _note_refusal(self, address: str, host: str) -> None:
        now = self._loop.time()
        if address in self._hung_up:
            self._last_end_on[host] = now
        if host == self._host or now - self._last_end_on.get(host, -math.inf) < _TRIAL_SECONDS:
            self._receiver.on_end(address)

    def _note_hang_up(self, address: str) -> None:
        if address not in self._incoming.values():
            self._hung_up.add(address)
            self._outgoing.setdefault(address, _Outgoing())
            self._dial(address, both_ways=False)


class _Writer(asyncio.Protocol):
    def __init__(self, owner: TcpTransport, address: str) -> None:
        self._owner, self._address = owner, address

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._connection = transport

    def connection_lost(self, error: Exception | None) -> None:
        peer = self._owner._outgoing[self._address]
        if peer.connection is self._connection and not self._owner._closed:
            peer.connection = None
            if self._address in self._owner._hung_up:  # it was dialed in its last moment
                self._owner._dial(self._address, both_ways=False)
            self._owner._receiver.on_reset(self._address)


class _Reader(asyncio.BufferedProtocol):
    """The first packet names both ends, as the port may have passed to another process."""

    def __init__(self, owner: TcpTransport) -> None:
        self._owner, self._sender = owner, ""
        self._buffer, self._filled = memoryview(bytearray(_FIRST_BUFFER)), 0

    def connection_made(self, transport: Any) -> None:
        self._connection: asyncio.Transport = transport
        self._owner._incoming[transport] = ""

    def connection_lost(self, error: Exception | None) -> None:
        del self._owner._incoming[self._connection]
        if self._sender and not error:
            self._owner._note_hang_up(self._sender)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        buffer, start, filled, needed = self._buffer, 0, self._filled + nbytes, 0
        while filled - start >= _LENGTH.size:
            needed = _LENGTH.size + _LENGTH.unpack_from(buffer, start)[0]
            if needed > (_LONGEST_PACKET if self._sender else _LONGEST_HELLO):
                return self._connection.abort()
            if start + needed > filled:
                break
            packet, start = buffer[start + _LENGTH.size : start + needed], start + needed
            if self._sender:
                self._owner._receiver.on_packet(self._sender, packet)
            elif not self._greet(bytes(packet).decode(errors="replace").split()):
                return self._connection.abort()
        self._filled = filled - start
        if needed > len(buffer):
            self._buffer = memoryview(bytearray(max(needed, 2 * len(buffer))))
        if start or self._buffer is not buffer:
            self._buffer[: self._filled] = buffer[start:filled]

    def _greet(self, hello: list[str]) -> bool:
        if len(hello) == 3 and hello[1] == self._owner.address:
            self._sender = self._owner._incoming[self._connection] = hello[0]
            self._owner._hung_up.discard(self._sender)
            if hello[2] == "1":  # what stalled one direction has stalled the other too
                self._owner._replace(self._sender, both_ways=False)
        return bool(self._sender)


def _framed(packet: Pieces) -> bytes:
    return b"".join([_LENGTH.pack(sum(map(len, packet))), *packet])
