"""A link: messages between two members, delivered once and in order while both stay members."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import Protocol

from looseknit.cluster.control.membership import MemberView
from looseknit.cluster.transport.arrivals import Arrivals
from looseknit.cluster.transport.message import Message
from looseknit.errors import WorkerLostError


class LinkDownError(WorkerLostError):
    """One of its ends has left the job."""


class Link(ABC):
    """A message that has been sent must not be changed."""

    def __init__(self, peer: int) -> None:
        self.peer = peer
        """The rank at the other end."""
        self.fault = ""
        """Why the link is down for good; empty until then. A broken connection is no fault."""
        self.arrivals = Arrivals()
        self._inbox: deque[Message] = deque()

    @abstractmethod
    def send(self, message: Message) -> None:
        """Never waits. On a link that is down, the message is dropped."""

    @abstractmethod
    def _await_mail(self) -> None:
        """Or a fault."""

    def deliver(self, message: Message, now: float) -> None:
        """For the transport to call, as soon as a message is here."""
        if not self.fault:
            self.arrivals.record(len(message.body), message.sent_at, now)
            self._inbox.append(message)

    def has_mail(self) -> bool:
        return bool(self._inbox)

    def poll(self) -> Message | None:
        """The next message, if it is here."""
        return self._inbox.popleft() if self._inbox else None

    def receive(self) -> Message:
        """Wait for the next message."""
        if not self._inbox:
            self._await_mail()
        if (message := self.poll()) is None:
            raise LinkDownError(f"Worker {self.peer} {self.fault}.")
        return message

    def cut(self, fault: str) -> None:
        """One end is lost. Messages that have arrived can still be read."""
        self.fault = self.fault or fault

    def close(self) -> None:
        """Nothing more is to be read. What has been sent still goes."""
        self.fault = self.fault or "has a link that is closed"
        self._inbox.clear()


class Network(Protocol):
    """All that the mathematics of gossip needs of a group."""

    @property
    def id(self) -> int: ...

    @property
    def founders(self) -> int:
        """How many workers began the job."""

    @property
    def views(self) -> Sequence[MemberView]:
        """Every change of members so far."""

    @property
    def version(self) -> int:
        """Of the membership at the last barrier, or at this worker's admission."""

    def link(self, peer: int, name: str = "") -> Link:
        """The link to `peer` that it knows by the same name."""
