"""Numbers 0, 1, 2 and so on in each epoch, each for whichever worker asks the leader first."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from looseknit.cluster.control.status import Status

_LAYOUT = struct.Struct("<?qq")
_EPOCHS_KEPT = 1000


class Ticket(NamedTuple):
    is_answer: bool
    epoch: int
    number: int
    """In a request, the least that will do."""

    def encode(self) -> bytes:
        return _LAYOUT.pack(*self)

    @classmethod
    def decode(cls, data: memoryview) -> "Ticket":
        return cls(*_LAYOUT.unpack(data))


class TicketCounter:
    def __init__(self) -> None:
        self._next: dict[int, int] = {}

    def answer(self, request: Ticket, statuses: Iterable[Status]) -> Ticket:
        """A new leader goes on from what the workers say that they have taken."""
        epoch, tickets = request.epoch, (status.ticket for status in statuses if status.ticket)
        taken = [number + 1 for of_epoch, number in tickets if of_epoch == epoch]
        number = max(self._next.get(epoch, 0), request.number, *taken)
        self._next[epoch] = number + 1
        self._next.pop(epoch - _EPOCHS_KEPT, None)
        return Ticket(True, epoch, number)
