"""Who is alive and how far they are, and meetings of all who are.

One thread does the roster's talking to the store, so a store that hangs cannot hang training.
"""

import json
import logging
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from looseknit.cluster.addresses import is_loopback, route_to
from looseknit.cluster.clock import WakingClock
from looseknit.cluster.ledger import Ledger, Reading, Status
from looseknit.cluster.limits import Limits
from looseknit.cluster.lookout import Lookout
from looseknit.cluster.membership import (
    FINISHED,
    STOPPED,
    Admit,
    Event,
    Knock,
    Lose,
    Membership,
)
from looseknit.cluster.meter import Meter
from looseknit.cluster.reports import own_life
from looseknit.cluster.store import Rendezvous, own_client
from looseknit.errors import WorkerLostError

log = logging.getLogger(__name__)

_HEARTBEAT, _REMOTE_HEARTBEAT = 0.25, 0.5
_FASTEST_POLL, _SLOWEST_POLL = 0.002, 0.1
_IDLE_POLL = 0.01
_LEAST_LAG = 0.5
_LAG_FADING = 0.1  # seconds a second
_NOBODY = -1
COORDINATOR_GONE = "The coordinator is gone: the launcher or worker 0, which held it, ended."


class NotAMemberError(WorkerLostError):
    """The job goes on, but not with this worker, unless it asks to be let in."""


class Change(NamedTuple):
    time: float
    worker: int
    """Its rank."""
    event: str
    """How it was lost, or that it joined."""


class Roster:
    def __init__(self, rendezvous: Rendezvous, limits: Limits) -> None:
        self.rank, self.founders, self.limits = rendezvous.rank, rendezvous.size, limits
        self.alone = rendezvous.alone
        self.id = self.rank if self.alone else _NOBODY
        self.membership = Membership(self.founders)
        self.lookout = Lookout(self.membership, limits.timeout)
        self.members = self.membership.members
        """Those at the last meeting: the same on all of them."""
        self.version = 0
        """The membership's, at that meeting or when this worker was let in."""
        self.meetings = 0
        self.own = Status(process=uuid.uuid4().hex[:12], life=own_life())
        self.failure = ""
        """How the coordinator was lost, if it was."""
        self.on_loss: Callable[[int], None] = lambda worker: None
        self.on_failure: Callable[[], None] = lambda: None
        self.clock, self.meter, self.changes = WakingClock(), Meter(), list[Change]()
        self._rendezvous = rendezvous
        self._remote = not is_loopback(route_to(rendezvous.host))
        self._events: deque[Event] = deque()
        self._value: str | None = None
        self._outcome: tuple[int, dict[int, Any]] | None = None
        self._waiting_since: float | None = None
        self._transfers, self._lag = 0, 0.0
        self._changed = threading.Condition()
        self._wake, self._stop = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="looseknit-roster", daemon=True)

    def start(self) -> None:
        if not self.alone:
            self._thread.start()
            threading.Thread(target=self._watch_lease, name="looseknit-lease", daemon=True).start()
            self.wait(lambda: self.lookout.looked_at)

    @property
    def is_member(self) -> bool:
        return self.id in self.membership.members

    @property
    def is_leader(self) -> bool:
        return self.membership.members[:1] == (self.id,)

    @property
    def was_last(self) -> bool:
        """After `leave`: whether all the others had left before."""
        last = self.membership.views[-1]
        return self.alone or (last.lost == self.id and not last.workers)

    def others(self) -> list[Status]:
        """The other members' statuses, at the last look."""
        statuses, members = self.lookout.statuses, self.membership.members
        return [statuses.get(worker) or Status() for worker in members if worker != self.id]

    def report_rounds(self, rounds: int) -> None:
        """Say that this worker has begun that many rounds: workers at a meeting must follow."""
        self.own.rounds = rounds
        if any(status.meeting > self.meetings for status in self.others()):
            self._wake.set()

    def hurry(self) -> None:
        """Publish this worker's status now."""
        self._wake.set()

    @contextmanager
    def transferring(self) -> Iterator[None]:
        """The block counts as work for as long as it lasts, so its waits need their own limits."""
        self._transfers += 1
        try:
            yield
        finally:
            self._transfers -= 1

    def check_coordinator(self) -> None:
        if self.failure:
            raise WorkerLostError(self.failure)

    def check(self) -> None:
        self.check_coordinator()
        if not self.is_member:
            reason = self.membership.lost.get(self.id, "came late")
            raise NotAMemberError(f"Worker {self.rank} {reason}, and the others went on.")

    def was_left_behind(self) -> bool:
        """True once, if the others trained on while this process was frozen."""
        if not self.alone and self.clock.pauses() != self.lookout.pauses:
            self.wait(lambda: self.clock.pauses() == self.lookout.pauses)
        behind, self.lookout.left_behind = self.lookout.left_behind, False
        return behind

    def propose(self, event: Event, wait: bool = True) -> None:
        """Add an event to the job's log, unless those before it rule it out."""
        if not self.alone:
            self._events.append(event)
            self._wake.set()
            self.wait(lambda: not (wait and self._events))
        elif self.membership.allows(event):
            self.membership.apply(event)

    def knock(self, reason: str) -> None:
        """Become a candidate, under a new id. The last member stays what it is."""
        self.propose(Knock(self.id, self.rank, self.own.process, reason))

    def wait(
        self,
        condition: Callable[[], object],
        idle: Callable[[], None] = lambda: None,
        seconds: float | None = None,
    ) -> bool:
        """Returns False after `seconds` or, by default, once no member has worked for long."""
        if condition():
            return True
        began, outer = self.clock.now(), self._waiting_since
        self._waiting_since = began
        self._wake.set()
        try:
            while True:
                with self.meter.waiting(), self._changed:
                    if condition() or (self._changed.wait(_IDLE_POLL) and condition()):
                        return True
                self.check_coordinator()
                idle()
                since = max(began, self.lookout.active_at) if seconds is None else began
                if self.clock.now() - since > (seconds or self.limits.patience):
                    return False
        finally:
            self._waiting_since = outer

    def meet(self, value: Any, idle: Callable[[int], None] = lambda rounds: None) -> dict[int, Any]:
        """Wait for every member, and return each one's JSON value by id.

        All get the same answer, whoever dies meanwhile. While waiting, `idle` is called again and
        again with the most rounds that any worker has begun.
        """
        if self.alone:
            return {self.id: json.loads(json.dumps(value))}
        self.check()
        last, self._outcome, self._value = self.meetings, None, json.dumps(value)

        def serve() -> None:
            self.check()
            with self._changed:  # rounds that come after this meeting must not be followed
                statuses = [] if self._outcome else self.others()
            idle(max((status.rounds for status in statuses), default=0))

        while not self.wait(lambda: self._outcome, serve):
            self.give_up_on(lambda status: status.meeting <= last)
        assert self._outcome is not None
        self.version, values = self._outcome
        self.members = tuple(values)
        return values

    def give_up_on(self, is_late: Callable[[Status], bool]) -> None:
        for worker, status in self.lookout.statuses.items():
            if worker != self.id and worker in self.membership.members and is_late(status):
                how = "made no progress for" if status.beat else "did not start within"
                self.propose(Lose(self.id, worker, f"{how} {self.limits.patience:g} s"))

    def leave(self, farewell: str, linger: float) -> None:
        """Tell the others. A worker that holds the store waits up to `linger` seconds for them."""
        if self.alone:
            return
        self._events.append(Lose(self.id, self.id, farewell))
        try:
            self.wait(lambda: not self._events, seconds=linger)
            if self._rendezvous.holds_store:
                self.wait(lambda: not self.membership.present, seconds=linger)
                time.sleep(2 * _FASTEST_POLL)
        except WorkerLostError:
            pass
        self._stop.set()
        self._wake.set()
        self._thread.join(0 if self.failure else linger)

    def fail(self, failure: str) -> None:
        if not self.failure:
            self.failure = failure
            self.on_failure()

    def _watch_lease(self) -> None:
        while not self._stop.wait(_HEARTBEAT):
            lease = self.limits.lease + self.lookout.grace
            if self.clock.now() - self.lookout.looked_at > lease:
                self.fail(f"The coordinator has not answered for {lease:g} s.")

    def _run(self) -> None:
        try:
            ledger = Ledger(own_client(self._rendezvous.store), self._rendezvous.job)
            self.founders = ledger.founders(self.founders)
            self.membership = Membership(self.founders)
            self.lookout = Lookout(self.membership, self.limits.timeout)
            if self.rank < self.founders and ledger.claim(self.rank, self.own):
                self.id = self.rank
            while not self._stop.is_set() and not self.failure:
                self._wake.clear()
                self._speak(ledger)
                self._listen(ledger)
                self._wake.wait(self._pause())
        except RuntimeError:
            self.fail(COORDINATOR_GONE)

    def _pause(self) -> float:
        """While waiting, a tenth of the time waited so far: quick, yet light on the store."""
        since = self._waiting_since
        beat = min(_REMOTE_HEARTBEAT if self._remote else _HEARTBEAT, self.limits.timeout / 4)
        if since is None:
            return beat
        # A worker that follows the others' rounds takes one step for each look.
        slowest = beat if self._remote and not self.own.rounds else _SLOWEST_POLL
        return min(max((self.clock.now() - since) / 10, _FASTEST_POLL), slowest)

    def _speak(self, ledger: Ledger) -> None:
        while self._events:
            event = self._events[0]
            while self.membership.allows(event):
                self._apply(first := ledger.append(self.membership.version, event))
                if first == event:
                    break
            with self._changed:
                self._events.popleft()
                self._changed.notify_all()
        if self._value is not None and self.is_member:
            value, self._value = self._value, None
            ledger.bring(self.meetings + 1, self.id, value)
            self.own.meeting = self.meetings + 1
        if self.id in self.membership.present:
            self.own.beat, self.own.meter = self.own.beat + 1, self.meter.reading()
            self.own.work += self._transfers
            ledger.publish(self.id, self.own)

    def _listen(self, ledger: Ledger) -> None:
        pauses, membership = self.clock.pauses(), self.membership
        while (reading := self._read(ledger)).event:
            self._apply(reading.event)
        number, outcome = self.own.meeting, None
        if number > self.meetings and self.is_member and self._all_at(number, reading.statuses):
            outcome = ledger.decide(number, membership.version, membership.members)
            while outcome and membership.version < outcome[0]:
                self._apply(ledger.read(membership.version, []).event)
        with self._changed:
            gone = self.lookout.look(reading, self.clock.now(), pauses)
            if outcome and self.id in outcome[1]:
                self._outcome, self.meetings = outcome, number
            self._changed.notify_all()
        if self.id in membership.present:
            for worker in gone.keys() - {self.id}:
                self._events.append(Lose(self.id, worker, gone[worker]))
                self._wake.set()

    def _read(self, ledger: Ledger) -> Reading:
        began = self.clock.now()
        reading = ledger.read(self.membership.version, self.membership.present)
        faded = self._lag - _LAG_FADING * (began - self.lookout.looked_at)
        self._lag = min(max(self.clock.now() - began, faded), self.limits.timeout)
        self.own.lag = round(self._lag, 1) if self._lag >= _LEAST_LAG else 0.0
        return reading

    def _all_at(self, meeting: int, statuses: dict[int, Status]) -> bool:
        admissions = self.membership.admissions
        return all(
            statuses[worker].meeting >= meeting
            or (worker in admissions and admissions[worker].meeting >= meeting)
            for worker in self.membership.members
        )

    def _note(self, worker: int, event: str) -> None:
        self.changes.append(Change(round(time.time(), 3), self.membership.ranks[worker], event))

    def _apply(self, event: Event | None) -> None:
        assert event is not None
        membership, before = self.membership, self.membership.members
        with self._changed:
            membership.apply(event)
            if isinstance(event, Admit) and event.worker == self.id:
                self.own.meeting = self.meetings = event.meeting
                self.version, self.members = membership.version, membership.members
        for worker in set(before) - set(membership.members):
            self.on_loss(worker)
            self._note(worker, membership.lost[worker])
            if self.is_leader and membership.lost[worker] not in (FINISHED, STOPPED):
                log.warning("%s", membership.fate(worker))
        if isinstance(event, Admit):
            self._note(event.worker, "joined")
        if isinstance(event, Admit) and self.is_leader:
            log.warning("Worker %d has joined.", membership.ranks[event.worker])
        if isinstance(event, Knock) and event.process == self.own.process:
            self.id, self._value = membership.newest_id, None
