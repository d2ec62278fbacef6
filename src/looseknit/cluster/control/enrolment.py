"""How hosts that find the same coordinator agree on a job and on their ranks. Imports no torch.

A hub outlives its jobs, and hosts that gave up waiting. So each host that comes begins a new roll,
which only the living sign, and the first roll to fill is the next job.
"""

import json
import logging
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from looseknit.cluster.control.coordinator import Coordinator, CoordinatorError
from looseknit.cluster.control.pulse import PULSE_KEY, STARTING, Pulse, PulseWatch
from looseknit.cluster.limits import JOINING_SECONDS, START_SECONDS, Limits
from looseknit.cluster.placement import Placement
from looseknit.errors import UsageError, WorkerLostError

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_POLL = 0.1
_CHANGES_OF_A_JOB = 3  # any fewer may be from one that is just ending


class JobRunningError(UsageError):
    pass


class Seat(NamedTuple):
    job: int
    plan: Sequence[int]
    """How many workers each founding host has."""
    host: int
    """Founders come first, and then newcomers."""
    ranks: range
    orders: Sequence[str] = ()


class Signature(NamedTuple):
    order: str
    """Ranks follow it, and then the time of arrival."""
    arrived: float
    name: str
    workers: int
    hosts: int


class Enrolment:
    def __init__(self, coordinator: Coordinator, where: str, workers: int) -> None:
        self._coordinator, self._where, self._workers = coordinator, where, workers
        self._name, self._pulse = uuid.uuid4().hex[:12], PulseWatch(coordinator)
        self._job, self._roll = -1, ""
        """The last job that it knows of, and the roll that it has signed."""

    def found(self, hosts: int, order: str, seconds: float) -> Seat:
        own = Signature(order, time.time(), self._name, self._workers, hosts)
        if (signers := self._await(lambda: self._sign(own), seconds)) is None:
            raise WorkerLostError(
                f"Not all {hosts} hosts came to {self._where} in {seconds:g} s. Run the command on "
                "each, and check that all name the same place."
            )
        plan, index = [each.workers for each in signers], signers.index(own)
        orders = [each.order for each in signers]
        return Seat(self._job, plan, index, self._ranks_from(sum(plan[:index])), orders)

    def join(self, seconds: float) -> Seat:
        """As a newcomer, with ranks that nobody has had."""
        if (seat := self._await(self._queue_up, seconds)) is None:
            raise UsageError(
                f"No job is running at {self._where}, so there is none to join. Start one with "
                "--hosts, or give each of its workers RANK and WORLD_SIZE."
            )
        return seat

    def _sign(self, own: Signature) -> list[Signature] | None:
        """Returns the job's founders, once this host is one of them."""
        coordinator = self._coordinator
        for signers in self._new_jobs():
            if own in signers:
                return signers
            self._roll = ""
            coordinator.put("job", str(self._job))
        if self._pulse.may_run():
            if self._pulse.changes < _CHANGES_OF_A_JOB:
                return None
            raise JobRunningError(
                f"A job is running at {self._where}, and all its hosts have come already. Add "
                "--join, or stop it and start all machines with the same --hosts."
            )
        roll = coordinator.read("roll") if self._roll else ""
        if not roll:
            coordinator.put("roll", roll := uuid.uuid4().hex[:12])
        if roll != self._roll:
            coordinator.append(f"roll/{roll}", json.dumps(own) + "\n")
            self._roll = roll
        lines = coordinator.read(f"roll/{roll}").splitlines()
        signers = list(dict.fromkeys(Signature(*json.loads(line)) for line in lines))
        for other in (each for each in signers if each.hosts != own.hosts and each < own):
            raise UsageError(f"--hosts is {own.hosts} here, and {other.hosts} there.")
        signers = [each for each in signers if each.hosts == own.hosts][: own.hosts]
        if len(signers) == own.hosts and own in signers:
            coordinator.put(PULSE_KEY, Pulse(STARTING).encode())  # first, for those who lose
            coordinator.claim(f"job/{self._job + 1}", json.dumps(sorted(signers)))
            return self._sign(own)
        return None

    def _new_jobs(self) -> Iterator[list[Signature]]:
        """The key `job` is a shortcut past most of the old ones."""
        coordinator = self._coordinator
        if self._job < 0:  # only at first: later, it might pass this host's own job
            self._job = int(coordinator.read("job") or 0)
        while plan := coordinator.read(f"job/{self._job + 1}"):
            self._job += 1
            yield [Signature(*each) for each in json.loads(plan)]

    def _queue_up(self) -> Seat | None:
        coordinator = self._coordinator
        if not (self._pulse.may_run() and self._pulse.changes):
            return None
        list(self._new_jobs())
        key = f"job/{self._job}"
        plan = [Signature(*each).workers for each in json.loads(coordinator.read(key) or "[]")]
        coordinator.append(f"{key}/newcomers", json.dumps([self._name, self._workers]) + "\n")
        hosts = dict(map(json.loads, coordinator.read(f"{key}/newcomers").splitlines()))
        before = [*plan, *list(hosts.values())[: list(hosts).index(self._name)]]
        return Seat(self._job, plan, len(before), self._ranks_from(sum(before))) if plan else None

    def _ranks_from(self, first: int) -> range:
        return range(first, first + self._workers)

    def _await(self, attempt: Callable[[], Result | None], seconds: float) -> Result | None:
        """The coordinator may be away for a while."""
        began = answered_at = time.monotonic()
        while True:
            try:
                if (result := attempt()) is not None or time.monotonic() - began > seconds:
                    return result
                answered_at = time.monotonic()
            except CoordinatorError as error:
                if time.monotonic() - answered_at > min(Limits().lease, seconds):
                    raise WorkerLostError(f"{self._where} has stopped answering. {error}") from None
            time.sleep(_POLL)


def enrol_worker(coordinator: Coordinator, where: str, placement: Placement | None) -> Seat:
    """One that no launcher of ours started is a host by itself. Without a rank, it joins."""
    enrolment = Enrolment(coordinator, where, workers=1)
    if placement is None:
        log.warning("This process has no RANK, so it joins the job at %s.", where)
        return enrolment.join(JOINING_SECONDS)
    rank = placement.rank
    try:
        seat = enrolment.found(placement.size, f"{rank:09}", START_SECONDS)
    except JobRunningError:
        return enrolment.join(JOINING_SECONDS)._replace(ranks=range(rank, rank + 1))
    if seat.orders != [f"{each:09}" for each in range(placement.size)]:
        raise UsageError(f"Two workers at {where} have the same RANK. Number them from 0.")
    return seat
