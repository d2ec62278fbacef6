"""A worker's links, which all share the router's one channel to each process."""

import hashlib
from collections import deque
from collections.abc import Callable

import numpy as np
import torch

from looseknit.cluster.control.agent import Agent
from looseknit.cluster.control.membership import NOBODY
from looseknit.cluster.control.membership_log import MembershipLog
from looseknit.cluster.meter import Meter
from looseknit.cluster.runtime import Runtime
from looseknit.cluster.transport.channel import Lane
from looseknit.cluster.transport.link import Link
from looseknit.cluster.transport.message import Message
from looseknit.cluster.transport.stream import Allocate, Bytes

_GPU_POLL = 0.0005
_NOT_FOR_CONTROL = 1 << 63


def allocator(device: torch.device) -> Allocate:
    """Of memory for the messages that arrive."""

    def pinned(size: int) -> Bytes:
        with torch.cuda.device(device):
            return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()

    return pinned if device.type == "cuda" else lambda size: np.empty(size, np.uint8)


class RoutedLink(Link):
    def __init__(self, links: "Links", address: str, key: int) -> None:
        super().__init__(NOBODY)
        self.address, self.key, self._links = address, key, links

    def send(self, message: Message) -> None:
        if not self.fault:
            self._links.post(self, message)

    def _await_mail(self) -> None:
        self._links.await_mail(self)


class Links:
    def __init__(
        self, agent: Agent, runtime: Runtime, meter: Meter, await_mail: Callable[[Link], None]
    ) -> None:
        self.await_mail = await_mail
        self._agent, self._runtime, self._meter = agent, runtime, meter
        self._links: dict[tuple[str, int], RoutedLink] = {}
        """Also those that are down, and those that only the other end has opened yet."""
        self._opened: dict[RoutedLink, tuple[int, int]] = {}
        """With the ids of this end and the other."""
        self._outbox: deque[tuple[RoutedLink, Message]] = deque()
        self._heard_at: dict[str, float] = {}
        self._is_draining = False
        agent.on_link_message = self._deliver

    def open(self, own: int, peer: int, name: str, log: MembershipLog) -> RoutedLink:
        membership, ends = log.membership, sorted((own, peer))
        # Two sides of a partition may give out the same ids, but not after the same entries.
        digest = log.digests[max(ends[1] - membership.founders, 0)]
        label = hashlib.blake2s(f"{digest} {ends} {name}".encode(), digest_size=8).digest()
        link = self._find(membership.addresses[peer], int.from_bytes(label) | _NOT_FOR_CONTROL)
        link.peer, self._opened[link] = membership.ranks[peer], (own, peer)
        return link

    def cut(self, why: Callable[[int, int], str]) -> None:
        """Those for whose two ends `why` has a reason."""
        for link, ends in list(self._opened.items()):
            if fault := why(*ends):
                link.cut(fault)
                del self._opened[link]
                self._discard_unsent(link)

    def by_peer(self) -> dict[str, tuple[int, float | None]]:
        """For each process that a link is open to: its rank, and when a message last came."""
        links = (link for link in list(self._opened) if not link.fault)
        return {link.address: (link.peer, self._heard_at.get(link.address)) for link in links}

    def bytes_from(self, address: str) -> int:
        """On all links from that process."""
        peer = self._agent.router.peers.get(address)
        return peer.channel.incoming[Lane.DATA].received if peer else 0

    def post(self, link: RoutedLink, message: Message) -> None:
        self._meter.sent += len(message.data)
        message.stamp(self._runtime.monotonic())
        self._outbox.append((link, message))
        if not self._is_draining:
            self._is_draining = True
            self._runtime.call(self._drain)

    def _find(self, address: str, key: int) -> RoutedLink:
        known = self._links.get((address, key))
        return known or self._links.setdefault((address, key), RoutedLink(self, address, key))

    def _discard_unsent(self, link: RoutedLink) -> None:
        self._runtime.call(lambda: self._agent.router.discard(link.address, {link.key}))

    def _deliver(self, sender: str, key: int, data: Bytes) -> None:
        self._heard_at[sender] = now = self._runtime.monotonic()
        self._find(sender, key).deliver(Message(data), now)

    def _drain(self) -> None:
        self._is_draining = False
        while self._outbox:
            link, message = self._outbox[0]
            if message.filled is not None:
                if not message.filled.query():
                    self._is_draining = True
                    return self._runtime.call(self._drain, _GPU_POLL)
                message.stamp(self._runtime.monotonic())
            self._outbox.popleft()
            self._agent.router.send(link.address, Lane.DATA, link.key, message.data.data)
