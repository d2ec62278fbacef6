"""How the founders of a job find each other: the only time that they wait for the coordinator."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from looseknit.cluster.control.attempts import AttemptRoll
from looseknit.cluster.control.coordinator import CoordinatorError
from looseknit.cluster.control.events import Lose
from looseknit.cluster.control.membership_log import LogEntry, MembershipLog
from looseknit.cluster.environment import Environment
from looseknit.cluster.limits import Limits
from looseknit.cluster.reports import Death, deaths_key
from looseknit.cluster.transport.transport import Transport
from looseknit.errors import UsageError, WorkerLostError

Result = TypeVar("Result")

PROTOCOL = 7  # raise it when messages change
_FASTEST_POLL, _SLOWEST_POLL = 0.002, 0.5


class Rendezvous:
    def __init__(self, environment: Environment, limits: Limits) -> None:
        self.absent: dict[int, str] = {}
        """Why each founder that did not come to some gathering did not."""
        self._coordinator, self._runtime = environment.coordinator, environment.runtime
        self._environment, self._limits = environment, limits
        self._rank, self._deaths = environment.rank, deaths_key(environment.scope)
        self.job = environment.job
        """Begins its keys at the coordinator."""
        if environment.shares_scope:
            self.job = f"{self.job}/{self._agree_on_attempt()}"
            self._deaths = deaths_key(self.job)
        # As the first to come said: a newcomer's own count includes itself.
        key, ours = f"{self.job}/founders", f"{environment.size} {PROTOCOL}"
        size, _, protocol = self.ask(lambda: self._coordinator.claim(key, ours)).partition(" ")
        self.founders = int(size)
        if protocol != str(PROTOCOL):
            self._withdraw("has another version of looseknit")
            raise UsageError(
                f"Worker {self._rank} has another version of looseknit than the job's first "
                "worker. Install the same one everywhere."
            )
        own = str(environment.replica_size)
        if (first := self.ask(lambda: self._coordinator.claim(f"{key}/replica", own))) != own:
            self._withdraw("has another --replica-size")
            raise UsageError(
                f"--replica-size is {own} here, and {first} for the job's first worker."
            )

    def found(self) -> tuple[str, Transport, MembershipLog]:
        """Returns where this worker listens, its transport, and the log as the job began."""
        route = self._environment.route
        routes = self.gather("routes", route) if route else {}
        try:
            host = self._environment.host(list(routes.values()))
            transport = self._environment.open_transport(host)
        except UsageError:
            self._withdraw("found no address to listen on")
            raise
        addresses = self.gather("addresses", transport.address)
        ranks = range(self.founders)
        founders = [addresses.get(rank, f"absent{rank}") for rank in ranks]
        log = MembershipLog.founded_by(founders, self._environment.replica_size)
        losses = (Lose(r, self.absent[r], abstains=True) for r in ranks if r not in addresses)
        return host, transport, log.extended(LogEntry(loss, 0, 0) for loss in losses)

    def gather(self, name: str, value: Any) -> dict[int, Any]:
        """Each founder's JSON value, by rank. All get the same answer, even those who are late."""
        coordinator, key, began = self._coordinator, f"{self.job}/{name}", self._now()
        if self._rank < (founders := self.founders):
            self.ask(lambda: coordinator.append(key, json.dumps([self._rank, value]) + "\n"))

        def look() -> str:
            if decided := coordinator.read(f"{key}/decided"):
                return decided
            values, absent = dict(map(json.loads, coordinator.read(key).splitlines())), {}
            if len(values) < founders:
                deaths = map(json.loads, coordinator.read(self._deaths).splitlines())
                absent = dict(map(Death._make, deaths)) | self.absent
                if self._now() - began > (patience := self._limits.patience):
                    late = f"did not start within {patience:g} s"
                    absent = dict.fromkeys(range(founders), late) | absent
            if any(rank not in values and rank not in absent for rank in range(founders)):
                return ""
            absent = {r: why for r, why in absent.items() if r not in values and r < founders}
            outcome = [sorted(values.items()), sorted(absent.items())]
            return coordinator.claim(f"{key}/decided", json.dumps(outcome))

        while not (decided := self.ask(look)):
            self._pause(began)
        values, absent = json.loads(decided)
        self.absent |= dict(absent)
        return dict(values)

    def ask(self, call: Callable[[], Result]) -> Result:
        """On another thread, as a silent coordinator blocks it. One that is there but frozen
        gets as long as a worker that has yet to start, and any other a short while."""
        runtime, results, errors = self._runtime, list[Result](), list[BaseException]()
        deadline = self._now() + self._limits.lease

        def run() -> None:
            try:
                results.append(call())
            except BaseException as error:
                errors.append(error)
            runtime.notify()

        while (left := deadline - self._now()) > 0:
            errors.clear()
            runtime.spawn(run)
            runtime.wait(lambda: results or errors, max(left, self._limits.patience))
            if results:
                return results[0]
            if errors and not isinstance(errors[0], CoordinatorError):
                raise errors[0]
            runtime.sleep(_SLOWEST_POLL)
        raise CoordinatorError(
            f"The coordinator has not answered for {self._limits.lease:g} s, and a worker cannot "
            "start or join without it. It is the hub, or the first launcher or worker 0 holds it."
        )

    def _agree_on_attempt(self) -> str:
        roll = AttemptRoll(self._coordinator, self.job, self._rank, self._environment.size)
        began, patience = self._now(), self._limits.patience
        while not (attempt := self.ask(roll.sign)):
            if self._now() - began > patience:
                raise WorkerLostError(
                    f"Worker {min(roll.missing)} did not start within {patience:g} s. Check that "
                    "it runs the same script and version of looseknit, or raise `patience`."
                )
            self._pause(began)
        return attempt

    def _pause(self, began: float) -> None:
        self._runtime.sleep(min(max((self._now() - began) / 10, _FASTEST_POLL), _SLOWEST_POLL))

    def _withdraw(self, cause: str) -> None:
        """So that the other founders need not wait for this one."""
        line = json.dumps(Death(self._rank, cause)) + "\n"
        self.ask(lambda: self._coordinator.append(self._deaths, line))

    def _now(self) -> float:
        return self._runtime.monotonic()
