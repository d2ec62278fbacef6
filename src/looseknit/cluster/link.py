"""A link: an ordered channel of messages between two workers, which fails on its own."""

import logging
import queue
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from looseknit.cluster.arrivals import Arrivals
from looseknit.cluster.limits import PATIENCE_SECONDS
from looseknit.cluster.membership import View
from looseknit.cluster.message import Message
from looseknit.errors import WorkerLostError

log = logging.getLogger(__name__)


class Link(ABC):
    """A message that has been sent must not be changed."""

    def __init__(self, peer: int, patience: float = PATIENCE_SECONDS) -> None:
        self.peer, self._patience = peer, patience
        """The rank at the other end."""
        self.fault = ""
        """Why the link is down; empty while it is up."""
        self.arrivals = Arrivals()
        self._inbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()

    @abstractmethod
    def send(self, message: Message) -> None:
        """Never waits. On a link that is down, the message is dropped."""

    def deliver(self, message: Message, now: float) -> None:
        """For the transport to call, as soon as a message is here."""
        self.arrivals.record(len(message.body), message.sent_at, now)
        self._inbox.put(message)

    def poll(self) -> Message | None:
        """The next message, if it is here."""
        return None if self._inbox.empty() else self._inbox.get()

    def receive(self, timeout: float | None = None) -> Message:
        """Wait for the next message."""
        timeout = timeout or self._patience
        try:
            message = self._inbox.get(block=not self.fault, timeout=timeout)
        except queue.Empty:
            self.give_up(f"sent nothing for {timeout:g} s")
            message = None
        if message is None:
            raise WorkerLostError(f"Worker {self.peer} {self.fault}.")
        return message

    def give_up(self, fault: str) -> None:
        """Cut the link and say so: its worker may be alive, and then nothing else would."""
        if not self.fault:
            log.warning("A link is down: worker %d %s.", self.peer, fault)
        self.cut(fault)

    def cut(self, fault: str) -> None:
        """Take the link down, from any thread. Messages that have arrived can still be read."""
        if not self.fault:
            self.fault = fault
            self._inbox.put(None)


class Network(Protocol):
    """All that the mathematics of gossip needs of a cluster."""

    @property
    def id(self) -> int: ...

    @property
    def size(self) -> int:
        """How many workers founded the job."""

    @property
    def timeout(self) -> float: ...

    @property
    def views(self) -> Sequence[View]:
        """Every change of members so far."""

    @property
    def version(self) -> int:
        """Of the view at the last meeting, or at this worker's admission."""

    def link(self, peer: int, capacity: int, name: str = "") -> Link:
        """The link to `peer`, which must ask for it too, for bodies of up to `capacity` bytes."""
