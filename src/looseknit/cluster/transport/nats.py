"""Packets through a hub, to which every worker dials out. Those within a host stay on loopback."""

import logging
import os
import zlib

from looseknit.cluster.addresses import LOOPBACK
from looseknit.cluster.control.nats import NatsCoordinator
from looseknit.cluster.hub import subjects
from looseknit.cluster.transport.tcp import TcpTransport
from looseknit.cluster.transport.transport import MalformedError, Pieces, Receiver
from looseknit.files.machine import machine_id

log = logging.getLogger(__name__)

_MOST_EARLY = 1024  # packets


class NatsTransport:
    """An address is TOKEN-PORT-HOST.MEMBER, from which a sibling works out the loopback one."""

    may_relay = False
    """The hub reaches everyone, and vouches only for a packet's last sender."""

    def __init__(self, hub: NatsCoordinator) -> None:
        self._connection, self._local = hub.connection, TcpTransport(LOOPBACK, hub.runtime.loop)
        self._here = f"-{_host()}.{hub.connection.invitation.member}"
        self.address = self.from_loopback(self._local.address)
        self._receiver: Receiver | None = None
        self._early: list[tuple[str, memoryview | None]] = []
        self._peers, self._suspects = set[str](), set[str]()
        own_packets = subjects.packets(self.address, subjects.ANYONE)
        hub.run(self._connection.subscribe(own_packets, self._on_packet))
        hub.run(self._connection.subscribe(subjects.ended(subjects.ANYONE), self._on_end))
        hub.run(self._connection.subscribe(subjects.REVOKED, self._on_revoked))

    @property
    def is_online(self) -> bool:
        return self._connection.is_up

    @property
    def refusal(self) -> str:
        return self._connection.refusal or self._local.refusal

    def start(self, receiver: Receiver) -> None:
        self._receiver, self._connection.on_change = receiver, self._on_change
        self._local.start(_Siblings(self, receiver))
        for early in self._early:
            self._on_packet(*early)
        self._early.clear()

    def send(self, address: str, packet: Pieces) -> None:
        if address.endswith(self._here):
            self._local.send(_on_loopback(address), packet)
        else:
            self._peers.add(address)
            self._connection.publish(subjects.packets(address, self.address), packet)

    def reconnect(self, address: str) -> None:
        """The connection to the hub watches itself."""
        if address.endswith(self._here):
            self._local.reconnect(_on_loopback(address))

    def close(self) -> None:
        self._receiver, self._connection.on_change = None, lambda: None
        self._local.close()
        self.announce_end(self.address)

    def announce_end(self, address: str) -> None:
        self._connection.publish(subjects.ended(address))

    def from_loopback(self, address: str) -> str:
        return f"{address.replace(f'@{LOOPBACK}:', '-')}{self._here}"

    def _on_packet(self, subject: str, packet: memoryview | None) -> None:
        sender = subjects.sender_of(subject)
        if self._receiver is None:
            self._early += [(subject, packet)] * (len(self._early) < _MOST_EARLY)
            return
        try:
            if packet is None:
                raise MalformedError
            self._receiver.on_packet(sender, packet)
        except MalformedError:
            if (member := subjects.member_of(sender)) not in self._suspects:
                self._suspects.add(member)
                log.warning(
                    "The hub's member %s sends malformed messages, which are dropped.", member
                )

    def _on_end(self, subject: str, message: memoryview | None) -> None:
        if self._receiver and message is not None:
            self._peers.discard(address := subjects.sender_of(subject))
            self._receiver.on_end(address)

    def _on_revoked(self, subject: str, message: memoryview | None) -> None:
        """Its workers are on no other side that counts, so their votes go with them."""
        member = bytes(message or b"").decode(errors="replace")
        gone = [address for address in self._peers if subjects.member_of(address) == member]
        if self._receiver and gone and not self._here.endswith(f".{member}"):
            log.warning("The invitation of %s was revoked.", subjects.name_of(member))
            self._peers.difference_update(gone)
            for address in gone:
                self._receiver.on_end(address)

    def _on_change(self) -> None:
        if self.is_online:
            log.warning("The hub answers again.")
        elif not self.refusal:
            log.warning(
                "The connection to the hub is lost. Training goes on while it is made anew."
            )


class _Siblings:
    """What the loopback transport reports, under the addresses that the job knows."""

    def __init__(self, owner: NatsTransport, receiver: Receiver) -> None:
        self._owner, self._receiver = owner, receiver

    def on_packet(self, sender: str, packet: memoryview) -> None:
        self._receiver.on_packet(self._owner.from_loopback(sender), packet)

    def on_reset(self, address: str) -> None:
        self._receiver.on_reset(self._owner.from_loopback(address))

    def on_end(self, address: str) -> None:
        self._owner.announce_end(address := self._owner.from_loopback(address))
        self._receiver.on_end(address)


def _on_loopback(address: str) -> str:
    token, port, _ = address.split("-", 2)
    return f"{token}@{LOOPBACK}:{port}"


def _host() -> str:
    """The same for processes that one parent started, if they share a loopback."""
    place = f"{machine_id('net')} {os.getppid()}"
    return f"{zlib.crc32(place.encode()):08x}"
