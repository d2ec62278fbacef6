"""Claiming an epoch's batches one by one, so that faster workers take more."""

from collections.abc import Iterator

from looseknit.cluster.control.membership import NOBODY
from looseknit.cluster.group import Group

_MOST_AHEAD = 8
_LONGEST_WAIT = 0.7  # seconds, unless two round trips take longer


class Tickets(Iterator[int]):
    """The numbers from `first` on, each to whichever worker asks the leader first.

    While the leader does not answer, each worker takes those that would be its own in turn.
    """

    def __init__(self, group: Group, epoch: int, seat: int, seats: int, first: int = 0) -> None:
        self._group, self._answers = group, group.agent.tickets
        self._epoch, self._seat, self._seats = epoch, seat, seats
        self._last, self._guessed, self._unanswered, self._leader = first - 1, False, 0, NOBODY
        self._ask()

    def __next__(self) -> int:
        group = self._group
        if not self._guessed:
            # As few ahead as hide the round trip: a ticket held is a batch that others lack.
            if not self._has_answer() and self._unanswered < _MOST_AHEAD:
                self._ask()
            self._ask()
            seconds = max(_LONGEST_WAIT, 2 * group.agent.round_trip_to_leader())
            group.wait(self._has_answer, seconds=seconds)
        elif not self._unanswered or self._leader != group.membership.leader:
            self._ask()
        if self._has_answer():
            number, self._unanswered = self._answers.popleft().number, max(self._unanswered - 1, 0)
            self._guessed = False
        else:
            number, self._guessed = (
                self._last + 1 + (self._seat - self._last - 1) % self._seats,
                True,
            )
        self._last = max(self._last, number)
        group.own.ticket = [self._epoch, self._last]
        return number

    def _ask(self) -> None:
        group, least = self._group, self._last + 1
        if self._leader != group.membership.leader:
            self._leader, self._unanswered = group.membership.leader, 0
        self._unanswered += 1
        group.runtime.call(lambda: group.agent.request_ticket(self._epoch, least))

    def _has_answer(self) -> bool:
        while self._answers and self._answers[0].epoch != self._epoch:
            self._answers.popleft()
        return bool(self._answers)
