"""Who is alive and how far they are, and meetings of all who are.

One thread does all the talking to the store, so a store that hangs cannot hang training.
"""

import json
import logging
import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import torch.distributed as dist

from looseknit.cluster.limits import STALL_SECONDS, START_SECONDS
from looseknit.cluster.store import own_client
from looseknit.errors import WorkerLostError

log = logging.getLogger(__name__)

_HEARTBEAT = 0.25
_FASTEST_POLL, _SLOWEST_POLL = 0.002, 0.1
_IDLE_POLL = 0.01
# A longer gap between two looks means that we were suspended, which is not the others' silence.
_LONGEST_GAP = 1.0


@dataclass
class Status:
    """What each worker keeps telling the others."""

    beat: int = 0
    steps: int = 0
    rounds: int = 0
    progress: float = 0.0
    meeting: int = 0
    lost: list[int] = field(default_factory=list)
    farewell: str = ""


class Roster:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self.members = tuple(range(size))
        """The workers at the last meeting: the same on all of them."""
        self.lost: dict[int, str] = {}
        """Why each worker that is gone is gone."""
        self.on_loss: Callable[[int], None] = lambda rank: None
        self.on_failure: Callable[[str], None] = lambda failure: None
        self.own = Status()
        self._store = store
        self._statuses = [Status() for _ in range(size)]
        self._silence = [0.0] * size
        self._proposal: str | None = None
        self._decided = 0
        self._outcome: dict[int, Any] | None = None
        self._failure = ""
        self._busy_at = time.monotonic()
        self._changed = threading.Condition()
        self._wake = threading.Event()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="looseknit-roster", daemon=True)
        if size > 1:
            self._thread.start()

    @property
    def leader(self) -> int:
        return next(rank for rank in self.members if rank not in self.lost)

    def lead(self) -> float:
        """How far this worker's progress was ahead of the live workers' mean, at the last look."""
        statuses = self._statuses
        mean = statistics.fmean(statuses[rank].progress for rank in self._live())
        return statuses[self.rank].progress - mean

    def report_rounds(self, rounds: int) -> None:
        """Say that this worker has begun that many rounds: workers at a meeting must follow."""
        self.own.rounds = rounds
        if any(status.meeting > self._decided for status in self._statuses):
            self._hurry()

    def check(self) -> None:
        if self._failure:
            raise WorkerLostError(self._failure)

    def meet(self, value: Any, idle: Callable[[int], None] = lambda rounds: None) -> dict[int, Any]:
        """Wait for every live worker, and return each one's JSON value by rank.

        All get the same answer, whoever dies meanwhile. While waiting, `idle` is called again and
        again with the most rounds that any worker has begun.
        """
        if self.size == 1:
            return {0: json.loads(json.dumps(value))}
        with self._changed:
            self._outcome, self._proposal = None, json.dumps(value)
        self._hurry()
        store_watch, stall_watch = _Watch(), _Watch()
        while True:
            with self._changed:
                if self._outcome is None and not self._failure:
                    self._changed.wait(_IDLE_POLL)
                outcome, statuses = self._outcome, self._statuses
            if outcome is not None:
                self.members = tuple(outcome)
                return outcome
            self.check()
            if store_watch.unchanged_for(self.own.beat) > self.timeout:
                raise WorkerLostError(f"The coordinator has not answered for {self.timeout:g} s.")
            activity = [(status.steps, status.rounds) for status in statuses]
            if stall_watch.unchanged_for(activity) > STALL_SECONDS:
                late = [rank for rank in self._live() if statuses[rank].meeting <= self._decided]
                raise WorkerLostError(
                    f"Workers {late} are alive, but have made no progress for {STALL_SECONDS:g} s."
                )
            idle(max(status.rounds for status in statuses))

    def leave(self, farewell: str, linger: float) -> None:
        """Tell the others. Worker 0 may hold the store, so it waits `linger` seconds for them."""
        if self.size == 1:
            return
        self.own.farewell = farewell
        self._hurry()
        if self.rank == 0:
            with self._changed:
                self._changed.wait_for(lambda: self._failure or self._live() == [0], linger)
        self._stop.set()
        self._wake.set()
        self._thread.join(linger)

    def _live(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.lost]

    def _hurry(self) -> None:
        self._busy_at = time.monotonic()
        self._wake.set()

    def _run(self) -> None:
        try:
            store = own_client(self._store)
            keys = [f"status/{rank}" for rank in range(self.size)]
            for key in keys:
                store.compare_set(key, "", json.dumps(asdict(Status())))
            looked_at = time.monotonic()
            while not self._stop.is_set():
                self._wake.clear()
                self._publish(store)
                statuses = [Status(**json.loads(text)) for text in store.multi_get(keys)]
                gap, looked_at = time.monotonic() - looked_at, time.monotonic()
                self._find_lost(statuses, min(gap, _LONGEST_GAP))
                outcome = self._decide(store, statuses)
                # Together, or a waiting worker could follow rounds that come after its meeting.
                with self._changed:
                    self._statuses = statuses
                    if outcome is not None:
                        self._outcome = outcome
                    self._changed.notify_all()
                self._wake.wait(self._pause())
            self._publish(store)
        except WorkerLostError as error:
            self._failure = str(error)
        except RuntimeError:
            self._failure = (
                "The coordinator is gone: the launcher or worker 0, which held it, ended."
            )
        if self._failure:
            self.on_failure(self._failure)
        with self._changed:
            self._changed.notify_all()

    def _pause(self) -> float:
        """While meeting, a tenth of the time waited so far: quick, yet light on the store."""
        if self.own.meeting == self._decided and not self.own.farewell:
            return _HEARTBEAT
        return min(max((time.monotonic() - self._busy_at) / 10, _FASTEST_POLL), _SLOWEST_POLL)

    def _publish(self, store: dist.Store) -> None:
        with self._changed:
            proposal, self._proposal = self._proposal, None
        if proposal is not None:
            self.own.meeting += 1
            # No worker is more than one meeting ahead of another, so two slots are enough.
            store.set(f"value/{self.own.meeting % 2}/{self.rank}", proposal)
            store.delete_key(f"members/{self.own.meeting - 2}")
        self.own.beat += 1
        self.own.lost = list(self.lost)
        store.set(f"status/{self.rank}", json.dumps(vars(self.own)))

    def _find_lost(self, statuses: list[Status], gap: float) -> None:
        for rank in self._live():
            status = statuses[rank]
            if rank == self.rank or rank in self.lost:
                continue
            if self.rank in status.lost and not self.own.farewell:
                raise self._given_up()
            for other in status.lost:
                if other != self.rank:
                    self._lose(other, statuses[other].farewell or "went silent")
            heard = status.beat != self._statuses[rank].beat
            self._silence[rank] = 0.0 if heard else self._silence[rank] + gap
            limit = self.timeout if status.beat else START_SECONDS
            if status.farewell:
                self._lose(rank, status.farewell)
            elif self._silence[rank] > limit:
                self._lose(rank, f"was silent for {limit:g} s")

    def _lose(self, rank: int, reason: str) -> None:
        if rank not in self.lost:
            self.lost[rank] = reason
            self.on_loss(rank)

    def _decide(self, store: dist.Store, statuses: list[Status]) -> dict[int, Any] | None:
        number, live = self.own.meeting, self._live()
        if number == self._decided or any(statuses[rank].meeting < number for rank in live):
            return None
        members = json.loads(store.compare_set(f"members/{number}", "", json.dumps(live)))
        if self.rank not in members:
            raise self._given_up()
        values = store.multi_get([f"value/{number % 2}/{rank}" for rank in members])
        for rank in set(self.members) - set(members):
            self._lose(rank, "went silent")
            log.warning("Worker %d %s.", rank, self.lost[rank])
        self._decided = number
        return {rank: json.loads(value) for rank, value in zip(members, values, strict=True)}

    def _given_up(self) -> WorkerLostError:
        return WorkerLostError(
            f"Worker {self.rank} was silent for over {self.timeout:g} s, and the others went on "
            "without it. If such pauses are normal, raise `timeout`."
        )


class _Watch:
    """For how long a value has stayed the same."""

    def __init__(self) -> None:
        self._value: object = None
        self._seconds = 0.0
        self._looked_at = time.monotonic()

    def unchanged_for(self, value: object) -> float:
        now = time.monotonic()
        gap = min(now - self._looked_at, _LONGEST_GAP)
        self._seconds = self._seconds + gap if value == self._value else 0.0
        self._value, self._looked_at = value, now
        return self._seconds
