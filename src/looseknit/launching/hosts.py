"""What the launchers of one job tell each other, by way of its coordinator."""

import contextlib
import json
import logging
import math
import threading
import time
from collections import deque
from dataclasses import dataclass, replace

from looseknit.cluster.control import pulse
from looseknit.cluster.control.coordinator import Coordinator, CoordinatorError
from looseknit.cluster.control.enrolment import Enrolment, Seat
from looseknit.cluster.descriptors import make_room
from looseknit.cluster.limits import JOINING_SECONDS, Limits
from looseknit.cluster.reports import Death, deaths_key, scope_of
from looseknit.launching.coordinators import coordinator_finder
from looseknit.launching.settings import LaunchSettings

log = logging.getLogger(__name__)

_POLL = 0.1
_QUIET_POLL = 1.0
"""While all goes well. Ten looks a second from each host would fill a thin link."""
_CLOSING_SECONDS = 2.0


@dataclass
class HostStatus:
    """What a launcher tells the others, whenever it changes."""

    attempt: int = 0
    busy: bool = True
    began: bool = False
    finished: list[int] | None = None
    """The ranks that finished the job, as its own workers report."""
    stop: int = 0
    """The signal that is stopping the whole job."""
    failed: bool = False
    """A worker found that this attempt cannot go on."""
    again: bool = False
    """It lost a worker, and has a restart to spend on another attempt."""
    gone: bool = False


class Hosts:
    """It does not judge which hosts live. The job's leader shows that the job does."""

    def __init__(self, settings: LaunchSettings, start_seconds: float) -> None:
        """Waits for the other hosts that start the job."""
        self.own, self._said = HostStatus(), HostStatus(attempt=-1)
        self.pulse_at = self._answered_at = time.monotonic()
        """When the job last showed that it has a leader."""
        self.is_starting = False
        """Until the job has a leader, its launchers give its pulse."""
        self.finder, self._settings = coordinator_finder(settings), settings
        self.coordinates, workers = self.finder.holds_it, settings.workers or 1
        make_room(served=workers * settings.hosts * self.coordinates, children=workers)
        self._seconds = JOINING_SECONDS if settings.join else start_seconds
        self._pulse, self._pulsed_at, self._refused = "", -math.inf, False
        self._others: dict[int, HostStatus] = {}
        self._deaths: deque[tuple[int, Death]] = deque()
        self._closing, self._connected = threading.Event(), contextlib.ExitStack()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._enrols_late = self.coordinates and settings.hosts == 1
        self.seat = Seat(1, [workers], 0, range(workers))
        if not self._enrols_late:
            awaited = "the job" if settings.join else f"{settings.hosts} hosts"
            if settings.join or settings.hosts > 1:
                log.info("Waiting for %s at %s.", awaited, self.finder.where)
            self._enrol()

    def open(self) -> None:
        """On a single host, torch thus loads while the workers start."""
        if self._enrols_late:
            self._enrol()
        self._answered_at = time.monotonic()
        self._thread.start()

    @property
    def is_cut_off(self) -> bool:
        """From the coordinator, for now. The workers do not need it."""
        is_silent = time.monotonic() - self._answered_at > Limits().lease
        return not self.coordinates and (self._refused or is_silent)

    @property
    def all_workers_have_left(self) -> bool:
        """It is known only once this host's own have."""
        last = pulse.Pulse.decode(self._pulse)
        return bool(last and last.state == pulse.STOPPED)

    def others(self) -> list[HostStatus]:
        return [] if self.is_cut_off else list(self._others.values())

    def finishers(self) -> list[int] | None:
        """The ranks that finished the job, if it has finished."""
        statuses = [self.own, *self._others.values()]
        return next((each.finished for each in statuses if each.finished is not None), None)

    def all_founders_are_ready(self) -> bool:
        """For another attempt."""
        founders, index = range(len(self.seat.plan)), self.seat.host
        others = [self._others.get(host) for host in founders if host != index]
        ready = (o and not o.gone and (not o.busy or o.attempt > self.own.attempt) for o in others)
        return not self.is_cut_off and index in founders and all(ready)

    def announce(self, death: Death) -> None:
        self._deaths.append((self.own.attempt, death))

    def close(self) -> None:
        self.own.busy, self.own.gone = False, True
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(_CLOSING_SECONDS)
        self._connected.close()

    def _enrol(self) -> None:
        settings, finder = self._settings, self.finder
        with contextlib.ExitStack() as stack:
            self._coordinator: Coordinator = finder.connect(self._seconds)
            stack.callback(self._coordinator.close)
            enrolment = Enrolment(self._coordinator, finder.where, settings.workers or 1)
            if settings.join:
                self.seat = enrolment.join(self._seconds)
                self._listen_to_others()
                self.own.attempt = max(
                    (other.attempt for other in self._others.values()), default=0
                )
            else:
                self.seat = enrolment.found(settings.hosts, finder.order, self._seconds)
            self._connected = stack.pop_all()

    def _run(self) -> None:
        is_last_time = False
        while not is_last_time:
            is_last_time = self._closing.is_set()
            try:
                self._speak()
                self._listen_to_others()
                self._answered_at, self._refused = time.monotonic(), False
            except CoordinatorError:
                self._refused = True
            self._await_news()

    def _await_news(self) -> None:
        own, deadline = self.own, time.monotonic() + _QUIET_POLL
        while not self._closing.wait(_POLL) and time.monotonic() < deadline:
            has_news = own != self._said or bool(self._deaths)
            if not self._refused and (has_news or not own.busy or own.stop or own.failed):
                return

    def _speak(self) -> None:
        coordinator, job = self._coordinator, self.seat.job
        while self._deaths:
            attempt, death = self._deaths[0]
            coordinator.append(deaths_key(scope_of(job, attempt)), json.dumps(death) + "\n")
            self._deaths.popleft()
        is_due = time.monotonic() - self._pulsed_at > pulse.PULSE_SECONDS / 2
        if self.is_starting and (self.own.gone or (self.own.busy and is_due)):
            state, self._pulsed_at = (
                pulse.STOPPED if self.own.gone else pulse.STARTING,
                time.monotonic(),
            )
            coordinator.put(pulse.PULSE_KEY, pulse.Pulse(state).encode())
        if (own := replace(self.own)) != self._said:
            line = json.dumps([self.seat.host, *vars(own).values()], separators=(",", ":"))
            coordinator.append(f"job/{job}/hosts", line + "\n")
            self._said = own

    def _listen_to_others(self) -> None:
        lines = map(json.loads, self._coordinator.read(f"job/{self.seat.job}/hosts").splitlines())
        self._others = {host: HostStatus(*said) for host, *said in lines if host != self.seat.host}
        if not self.own.busy:
            before, self._pulse = self._pulse, self._coordinator.read(pulse.PULSE_KEY)
            self.pulse_at = time.monotonic() if self._pulse != before else self.pulse_at
