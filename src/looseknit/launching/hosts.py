"""How the launchers of one job find each other, share out ranks, and keep in touch."""

import errno
import json
import logging
import queue
import socket
import threading
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from looseknit.cluster.addresses import LOOPBACK, coordinator_address, is_own_address, listen
from looseknit.cluster.limits import SILENCE_SECONDS
from looseknit.cluster.reports import DEATHS_KEY, Death
from looseknit.errors import UsageError, WorkerLostError
from looseknit.launching.settings import LaunchSettings

if TYPE_CHECKING:
    from torch.distributed import Store

log = logging.getLogger(__name__)

_POLL = 0.1
_QUIET_POLL = 1.0
"""While all goes well. Ten looks a second from each host would fill a thin link."""
_JOINING_SECONDS = 30.0


@dataclass
class Standing:
    """What each launcher keeps telling the others."""

    beat: int = 0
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
    def __init__(self, settings: LaunchSettings, start_seconds: float) -> None:
        """Waits for the other hosts that start the job."""
        self.own, self._lost, self._heard_at = Standing(), False, time.monotonic()
        self._settings, self._workers = settings, settings.workers or 1
        self._start_seconds = start_seconds
        self._others: dict[int, Standing] = {}
        self._silence: dict[int, float] = {}
        self._deaths: queue.SimpleQueue[tuple[int, Death]] = queue.SimpleQueue()
        self._store: Store | None = None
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
        if self._store is None:
            self._connect().set("host/0", json.dumps(vars(self.own)))
            self._publish_plan([self._workers])
        self._heard_at = time.monotonic()
        self._thread.start()

    @property
    def lost(self) -> bool:
        """Whether the coordinator is."""
        silent = time.monotonic() - self._heard_at > 3 * SILENCE_SECONDS
        return self._lost or (silent and not self.coordinates)

    def others(self) -> list[Standing]:
        """Those still heard from."""
        others = [] if self.lost else list(self._others.items())
        return [other for host, other in others if self._silence[host] < 2 * SILENCE_SECONDS]

    def finishers(self) -> list[int] | None:
        """The ranks that finished the job, if it has finished."""
        standings = [self.own, *list(self._others.values())]
        return next((each.finished for each in standings if each.finished is not None), None)

    def all_founders_remain(self) -> bool:
        present = [other for other in self.others() if not other.gone]
        founders = [self._others.get(host) for host in range(self._founding_hosts)]
        remaining = sum(any(founder is other for other in present) for founder in founders)
        return not self.lost and remaining + 1 == self._founding_hosts > self._index

    def announce(self, death: Death) -> None:
        self._deaths.put((self.own.attempt, death))

    def close(self) -> None:
        self.own.busy, self.own.gone = False, True
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(1)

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

    def _connect(self) -> "Store":
        from looseknit.cluster import store

        seconds = _JOINING_SECONDS if self._settings.join else self._start_seconds
        whole = store.serve(self._listener) if self._listener else None
        self._whole = whole or store.reach(self.host, self.port, seconds)
        self._store = store.of_attempt(self._whole, "launchers")
        return self._store

    def _gather(self) -> None:
        settings = self._settings
        awaited = "the job" if settings.join else f"{settings.hosts} hosts"
        log.info("Waiting for %s at %s.", awaited, settings.coordinator)
        store = self._connect()
        try:
            if settings.join:
                self._await(["plan"])
                self._index = len(json.loads(store.get("plan"))) + store.add("joined", 1) - 1
            elif not self.coordinates:
                self._index = store.add("founded", 1)
            if not settings.join and self._index >= settings.hosts:
                raise UsageError(f"All {settings.hosts} hosts have come already. Add --join.")
            store.set(f"host/{self._index}", json.dumps(vars(self.own)))
            store.set(f"workers/{self._index}", str(self._workers))
            if self.coordinates:
                self._await(keys := [f"workers/{host}" for host in range(settings.hosts)])
                self._publish_plan([int(count) for count in store.multi_get(keys)])
            self._await(["plan"])
            self._take_ranks(json.loads(store.get("plan")))
        except RuntimeError as error:
            if isinstance(error, WorkerLostError):
                raise
            raise WorkerLostError(f"The coordinator at {settings.coordinator} is gone.") from None

    def _publish_plan(self, workers: list[int]) -> None:
        assert self._store is not None
        self._store.set("plan", json.dumps(workers))

    def _take_ranks(self, plan: list[int]) -> None:
        assert self._store is not None
        self._founding_hosts, self.founders = len(plan), sum(plan)
        first = sum(plan[: self._index])
        if self._settings.join:
            first += self._store.add("ranks", self._workers) - self._workers
            self.own.attempt = Standing(**json.loads(self._store.get("host/0"))).attempt
        elif len(plan) != self._settings.hosts:
            raise UsageError(f"--hosts is {self._settings.hosts} here, and {len(plan)} there.")
        self.ranks = range(first, first + self._workers)

    def _await(self, keys: list[str]) -> None:
        assert self._store is not None
        deadline = time.monotonic() + (seconds := self._start_seconds)
        while not self._store.check(keys):
            if time.monotonic() > deadline:
                raise WorkerLostError(
                    f"Not all hosts came to {self._settings.coordinator} in {seconds:g} s. "
                    "Run the command on each, and check that HOST is one of them."
                )
            time.sleep(_POLL)

    def _run(self) -> None:
        waited = 0.0
        try:
            while not self._closing.is_set():
                said = self._speak()
                self._listen_to_others(waited)
                self._heard_at = time.monotonic()
                waited = self._await_news(said)
            self._speak()
        except RuntimeError:
            self._lost = True

    def _await_news(self, said: Standing) -> float:
        """Returns for how long it waited."""
        own, waited = self.own, _POLL
        while not self._closing.wait(_POLL) and waited < _QUIET_POLL:
            if own != said or not self._deaths.empty() or not own.busy or own.stop or own.failed:
                break
            waited += _POLL
        return waited

    def _speak(self) -> Standing:
        from looseknit.cluster.store import of_attempt

        assert self._store is not None
        while not self._deaths.empty():
            attempt, death = self._deaths.get()
            store: Any = of_attempt(self._whole, attempt)
            store.append(DEATHS_KEY, json.dumps(death) + "\n")
        self.own.beat += 1
        said = replace(self.own)
        self._store.set(f"host/{self._index}", json.dumps(vars(said), separators=(",", ":")))
        return said

    def _listen_to_others(self, waited: float) -> None:
        assert self._store is not None
        for host in range(self._founding_hosts + self._store.add("joined", 0)):
            new = host not in self._others and host != self._index
            if new and self._store.check([f"host/{host}"]):
                self._silence[host], self._others[host] = 0.0, Standing()
        hosts = list(self._others)
        texts = self._store.multi_get([f"host/{host}" for host in hosts]) if hosts else []
        for host, text in zip(hosts, texts, strict=True):
            standing = Standing(**json.loads(text))
            heard = standing.beat != self._others[host].beat or standing.gone
            self._silence[host] = 0.0 if heard else self._silence[host] + waited
            self._others[host] = standing
