"""Reading a link without waiting, and emptying it when workers meet."""

import contextlib
from collections import deque
from collections.abc import Sequence

from looseknit.cluster.limits import PATIENCE_SECONDS, SLOWEST_RATE
from looseknit.cluster.link import Link, Network
from looseknit.cluster.message import Message
from looseknit.errors import WorkerLostError

_END = Message.blank(0)


class Mailbox:
    """Each end marks where it stopped. What came before both marks is all that was in flight."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._messages: deque[Message] = deque()
        self._ended = False

    def has_mail(self) -> bool:
        while not self._ended and (message := self.link.poll()) is not None:
            self._file(message)
        return bool(self._messages)

    def take(self) -> Message | None:
        """The next message, if one is here."""
        return self._messages.popleft() if self.has_mail() else None

    def _await_end(self, timeout: float) -> None:
        with contextlib.suppress(WorkerLostError):
            while not self._ended:
                self._file(self.link.receive(timeout))
        self._ended = False

    def _file(self, message: Message) -> None:
        if len(message.body) == 0:
            self._ended = True
        else:
            self._messages.append(message)


def patience(network: Network, capacity: int) -> float:
    """Seconds to wait for one message from a worker that is alive."""
    return network.timeout + min(capacity / SLOWEST_RATE, PATIENCE_SECONDS)


def flush(mailboxes: Sequence[Mailbox], timeout: float) -> None:
    """Wait until each holds all that was sent to it. Their other ends must flush too."""
    for mailbox in mailboxes:
        mailbox.link.send(_END)
    for mailbox in mailboxes:
        mailbox._await_end(timeout)
