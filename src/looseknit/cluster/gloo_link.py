"""A link over a gloo group of two. A group fails as a whole, so every pair has its own."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from looseknit.cluster.gloo import sever
from looseknit.cluster.link import Link
from looseknit.cluster.message import Message
from looseknit.cluster.meter import Meter

_TAG = 0
# A wait that times out closes the link, and a link may idle for hours. Those who wait for a
# message have their own limits.
_NO_TIMEOUT = timedelta(days=365)
# gloo sends only into a posted receive, so those posted ahead save a round trip each.
_POSTED_AHEAD = 3


class GlooLink(Link):
    def __init__(
        self,
        peer: int,
        patience: float,
        capacity: int,
        device: torch.device,
        connect: Callable[[Link], Any],
        on_closed: Callable[[], None],
        meter: Meter,
    ) -> None:
        """`connect` returns the group, or None if the link is cut before its other end comes."""
        super().__init__(peer, patience)
        self._capacity, self._device = capacity, device
        self._connect, self._on_closed, self._meter = connect, on_closed, meter
        self._group: Any = None
        self._other = 0
        self._outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._receiver = threading.Thread(target=self._receive_all, daemon=True)
        self._sender = threading.Thread(target=self._send_all, daemon=True)
        self._sender.start()

    def send(self, message: Message) -> None:
        if len(message.body) > self._capacity:  # gloo would abort the receiver's process
            raise ValueError(f"{len(message.body)} bytes do not fit a link of {self._capacity}.")
        if not self.fault:
            self._meter.sent += len(message.data)
            message.stamp(time.monotonic())
            self._outbox.put(message)

    def receive(self, timeout: float | None = None) -> Message:
        with self._meter.waiting():
            return super().receive(timeout)

    def cut(self, fault: str) -> None:
        super().cut(fault)
        self._outbox.put(None)

    @property
    def ended(self) -> bool:
        return not self._sender.is_alive() and not self._receiver.is_alive()

    def close(self, deadline: float) -> None:
        """End the threads: one that wakes while Python exits aborts the process.

        Nothing wakes one that is in mid-transfer with a dead peer, so it is safe to leave.
        """
        self.cut("closed its link")
        if self._group is not None:
            sever(self._group)
        for thread in (self._sender, self._receiver):
            if thread.is_alive():
                thread.join(max(deadline - time.monotonic(), 0))

    def _send_all(self) -> None:
        try:
            self._group = self._connect(self)
        except RuntimeError as error:
            self.give_up(f"cannot be reached ({error}). Check the firewall and GLOO_SOCKET_IFNAME")
        if self._group is None:
            return
        self._other = 1 - self._group.rank()
        self._receiver.start()
        try:
            while self._send(self._outbox.get()):
                pass
        except RuntimeError:
            self._lose()
        sever(self._group)

    def _lose(self) -> None:
        if not self.fault:
            self._on_closed()
        self.cut("closed its link")

    def _send(self, message: Message | None) -> bool:
        if message is None:
            return False
        if message.filled is not None and not message.filled.query():
            message.filled.synchronize()
            message.stamp(time.monotonic())
        self._group.send([torch.from_numpy(message.data)], self._other, _TAG).wait(_NO_TIMEOUT)
        return True

    def _receive_all(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        try:
            posted = deque(self._post() for _ in range(_POSTED_AHEAD))
            while True:
                posted[0][1].wait(_NO_TIMEOUT)
                self.deliver(posted.popleft()[0], time.monotonic())
                posted.append(self._post())
        except RuntimeError:
            self._lose()

    def _post(self) -> tuple[Message, Any]:
        """A receive for the longest message that can come."""
        message = Message.blank(self._capacity, pinned=self._device.type == "cuda")
        return message, self._group.recv([torch.from_numpy(message.data)], self._other, _TAG)
