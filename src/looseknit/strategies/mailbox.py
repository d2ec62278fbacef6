"""Reading a link without waiting, and emptying it at a barrier or before it closes."""

import contextlib
from collections import deque
from collections.abc import Sequence

from looseknit.cluster.transport.link import Link, LinkDownError
from looseknit.cluster.transport.message import Message


class Mailbox:
    """Each end marks where it stopped. What came before both marks is all that was in flight."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._messages: deque[Message] = deque()
        self._has_marked = self._has_their_mark = False

    def has_mail(self) -> bool:
        while not self._has_their_mark and (message := self.link.poll()) is not None:
            self._file(message)
        return bool(self._messages)

    def take(self) -> Message | None:
        """The next message, if one is here."""
        return self._messages.popleft() if self.has_mail() else None

    def mark_end(self) -> None:
        if not self._has_marked:
            self._has_marked = True
            self.link.send(Message.blank(0))

    def has_all(self) -> bool:
        """Whether the other end's mark has come."""
        self.has_mail()
        return self._has_their_mark

    def _await_mark(self) -> None:
        while not self._has_their_mark and not self.link.fault:
            with contextlib.suppress(LinkDownError):
                self._file(self.link.receive())
        self._has_marked = self._has_their_mark = False

    def _file(self, message: Message) -> None:
        if len(message.body) == 0:
            self._has_their_mark = True
        else:
            self._messages.append(message)


def flush(mailboxes: Sequence[Mailbox]) -> None:
    """Wait until each holds all that was sent to it. Their other ends must flush too."""
    for mailbox in mailboxes:
        mailbox.mark_end()
    for mailbox in mailboxes:
        mailbox._await_mark()
