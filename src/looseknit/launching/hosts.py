"""How the launchers of one job find each other, share out ranks, and tell each other their news."""

import errno
import json
import logging
import queue
import socket
import threading
import time
import uuid
from dataclasses import dataclass, replace

from looseknit.cluster.addresses import LOOPBACK, coordinator_address, is_own_address, listen
from looseknit.cluster.control.coordinator import Coordinator, CoordinatorError
from looseknit.cluster.limits import Limits
from looseknit.cluster.reports import DEATHS_KEY, PULSE_KEY, Death
from looseknit.errors import UsageError, WorkerLostError
from looseknit.launching.settings import LaunchSettings

log = logging.getLogger(__name__)

_POLL = 0.1
_QUIET_POLL = 1.0
"""While all goes well. Ten looks a second from each host would fill a thin link."""
_JOINING_SECONDS = 30.0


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
        self._settings, self._workers = settings, settings.workers or 1
        self._start_seconds, self._pulse, self._refused = start_seconds, "", False
        self._others: dict[int, HostStatus] = {}
        self._deaths: queue.SimpleQueue[tuple[int, Death]] = queue.SimpleQueue()
        self._coordinators: dict[object, Coordinator] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        host, self.port = settings.address() if settings.coordinator else (LOOPBACK, 0)
        self.host = coordinator_address(host)
        self._listener = None if settings.join else self._listen()
        self.coordinates = self._listener is not None
        self._index, self._founding_hosts = 0, settings.hosts
        self.founders, self.ranks = self._workers, range(self._workers)
        if self._listener:
            self.port = self._listener.getsockname()[1]
        if settings.hosts > 1 or not self.coordinates:
            self._gather()

    def open(self) -> None:
        """On a single host, torch thus loads while the workers start."""
        if not self._coordinators:
            self._connect().put("plan", json.dumps([self._workers]))
        self._answered_at = time.monotonic()
        self._thread.start()

    @property
    def is_cut_off(self) -> bool:
        """From the coordinator, for now. The workers do not need it."""
        is_silent = time.monotonic() - self._answered_at > Limits().lease
        return not self.coordinates and (self._refused or is_silent)

    def others(self) -> list[HostStatus]:
        return [] if self.is_cut_off else list(self._others.values())

    def finishers(self) -> list[int] | None:
        """The ranks that finished the job, if it has finished."""
        statuses = [self.own, *self._others.values()]
        return next((each.finished for each in statuses if each.finished is not None), None)

    def all_founders_are_ready(self) -> bool:
        """For another attempt."""
        others = [self._others.get(h) for h in range(self._founding_hosts) if h != self._index]
        ready = (o and not o.gone and (not o.busy or o.attempt > self.own.attempt) for o in others)
        return not self.is_cut_off and self._index < self._founding_hosts and all(ready)

    def announce(self, death: Death) -> None:
        self._deaths.put((self.own.attempt, death))

    def close(self) -> None:
        self.own.busy, self.own.gone = False, True
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(1)
        for coordinator in list(self._coordinators.values()):
            coordinator.close()

    def _listen(self) -> socket.socket | None:
        """The first launcher on the coordinator's machine is the coordinator."""
        if not is_own_address(self.host):
            if self._settings.hosts == 1:
                raise UsageError(
                    f"{self._settings.address()[0]} is not this machine. Add --hosts, or --join."
                )
            return None
        try:
            return listen(self.host, self.port)
        except UsageError as error:
            taken = getattr(error.__context__, "errno", None) == errno.EADDRINUSE
            if taken and self._settings.hosts > 1:
                return None
            raise

    def _connect(self) -> Coordinator:
        from looseknit.cluster.control import torch_store

        seconds = _JOINING_SECONDS if self._settings.join else self._start_seconds
        served = torch_store.serve(self._listener) if self._listener else None
        self._store = served or torch_store.reach(self.host, self.port, seconds)
        return self._coordinator("launchers")

    def _coordinator(self, attempt: object) -> Coordinator:
        from looseknit.cluster.control.torch_store import TorchStoreCoordinator

        if attempt not in self._coordinators:
            self._coordinators[attempt] = TorchStoreCoordinator(self._store, attempt)
        return self._coordinators[attempt]

    def _gather(self) -> None:
        settings = self._settings
        awaited = "the job" if settings.join else f"{settings.hosts} hosts"
        log.info("Waiting for %s at %s.", awaited, settings.coordinator)
        coordinator = self._connect()
        try:
            earlier = [] if self.coordinates else self._queue_up(coordinator)
            self._index = len(earlier) + (not self.coordinates)
            if not settings.join and self._index >= settings.hosts:
                raise UsageError(f"All {settings.hosts} hosts have come already. Add --join.")
            if self.coordinates:
                others = self._await(coordinator, "founders", lines=settings.hosts - 1)
                coordinator.put("plan", json.dumps([self._workers, *(n for _, n in others)]))
            (plan,) = self._await(coordinator, "plan", lines=1)
            self._index += (len(plan) - 1) * settings.join
            self._listen_to_others()
        except CoordinatorError:
            raise WorkerLostError(f"The coordinator at {settings.coordinator} is gone.") from None
        if not settings.join and len(plan) != settings.hosts:
            raise UsageError(f"--hosts is {settings.hosts} here, and {len(plan)} there.")
        self._founding_hosts, self.founders = len(plan), sum(plan)
        first = sum(plan) + sum(earlier) if settings.join else sum(plan[: self._index])
        self.ranks = range(first, first + self._workers)
        if settings.join:
            self.own.attempt = max((other.attempt for other in self._others.values()), default=0)

    def _queue_up(self, coordinator: Coordinator) -> list[int]:
        """Returns how many workers each host has that came earlier in the same way."""
        key, name = "newcomers" if self._settings.join else "founders", uuid.uuid4().hex
        coordinator.append(key, json.dumps([name, self._workers]) + "\n")
        hosts = dict(map(json.loads, coordinator.read(key).splitlines()))
        return list(hosts.values())[: list(hosts).index(name)]

    def _await(self, coordinator: Coordinator, key: str, lines: int) -> list[list[int]]:
        deadline = time.monotonic() + (seconds := self._start_seconds)
        while len(found := coordinator.read(key).splitlines()) < lines:
            if time.monotonic() > deadline:
                raise WorkerLostError(
                    f"Not all hosts came to {self._settings.coordinator} in {seconds:g} s. "
                    "Run the command on each, and check that HOST is one of them."
                )
            time.sleep(_POLL)
        return list(map(json.loads, found[:lines]))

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
            has_news = own != self._said or not self._deaths.empty()
            if not self._refused and (has_news or not own.busy or own.stop or own.failed):
                return

    def _speak(self) -> None:
        while not self._deaths.empty():
            attempt, death = self._deaths.get()
            self._coordinator(attempt).append(DEATHS_KEY, json.dumps(death) + "\n")
        if (own := replace(self.own)) != self._said:
            line = json.dumps([self._index, *vars(own).values()], separators=(",", ":"))
            self._coordinator("launchers").append("statuses", line + "\n")
            self._said = own

    def _listen_to_others(self) -> None:
        lines = map(json.loads, self._coordinator("launchers").read("statuses").splitlines())
        self._others = {host: HostStatus(*said) for host, *said in lines if host != self._index}
        if not self.own.busy:
            before, self._pulse = self._pulse, self._coordinator(self.own.attempt).read(PULSE_KEY)
            self.pulse_at = time.monotonic() if self._pulse != before else self.pulse_at
