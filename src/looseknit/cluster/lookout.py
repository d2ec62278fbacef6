"""Judges from their statuses which workers are gone, and whether this one has been away."""

from collections.abc import Iterator

from looseknit.cluster.ledger import Reading, Status
from looseknit.cluster.membership import Membership

# A longer gap between two looks is our trouble or the store's, not the others' silence.
_LONGEST_GAP = 1.0
_SUSPECTS_SILENCE = 2.0
_STEPS_TO_MISS = 10
_LAGS_TO_WAIT = 4  # TCP resends a lost heartbeat after about two round trips, and then after four


class Lookout:
    def __init__(self, membership: Membership, timeout: float) -> None:
        self.statuses: dict[int, Status] = {}
        self.looked_at = 0.0
        self.active_at = 0.0
        """When a member last showed that its loop runs."""
        self.pauses = 0
        """How often this process had been frozen when the last look began."""
        self.left_behind = False
        """The others trained on while this process was frozen."""
        self._membership, self._timeout = membership, timeout
        self._silence: dict[int, float] = {}
        self._suspected_at: dict[int, float] = {}

    @property
    def grace(self) -> float:
        """Added to each wait for a sign of life: on a full link, those queue behind the weights."""
        lag = max((status.lag for status in self.statuses.values()), default=0.0)
        return min(_LAGS_TO_WAIT * lag, 2 * self._timeout)

    def suspect(self, *workers: int) -> None:
        """A link to one of them has closed, so a short silence is proof enough."""
        self._suspected_at.update(dict.fromkeys(workers, self.looked_at))

    def look(self, reading: Reading, now: float, pauses: int) -> dict[int, str]:
        """Returns why each worker that is gone is gone."""
        gap, earlier = min(now - self.looked_at, _LONGEST_GAP), self.statuses
        silence = {}
        for worker, status in reading.statuses.items():
            before = earlier.get(worker, status)
            awaited = not status.beat and worker == self._membership.ranks[worker]
            heard = awaited or status.beat != before.beat
            silence[worker] = 0.0 if heard else self._silence.get(worker, 0.0) + gap
            if (status.work, status.meeting) != (before.work, before.meeting):
                self.active_at = now
            if pauses != self.pauses and status.steps - before.steps >= _STEPS_TO_MISS:
                self.left_behind = True
        self._silence, self.statuses = silence, reading.statuses
        self.looked_at, self.pauses = now, pauses
        return dict(self._silent()) | dict(self._dead(reading))

    def _silent(self) -> Iterator[tuple[int, str]]:
        longest, suspects = self._timeout + self.grace, _SUSPECTS_SILENCE + self.grace
        for worker, seconds in self._silence.items():
            since = self.looked_at - self._suspected_at.get(worker, -float("inf"))
            if seconds > longest:
                yield worker, f"was silent for {longest:g} s"
            elif seconds > suspects and since < 2 * suspects:
                yield worker, "closed its links and went silent"

    def _dead(self, reading: Reading) -> Iterator[tuple[int, str]]:
        last = {death.rank: death for death in reading.deaths}
        for worker, status in reading.statuses.items():
            death = last.get(self._membership.ranks[worker])
            # A founder that never came may yet come in its next life.
            if death and (status.life <= death.life if status.process else death.final):
                yield worker, death.cause
