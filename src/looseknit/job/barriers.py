"""What workers come to a barrier for, and why none waits at one that the others will not come to.

A worker waits for all the others to want any barrier at all. The most urgent purpose is served by
everyone, and those who came for another then come again. So a worker that has run out of batches,
or has finished, still takes part in whatever the others need.

A worker that is apart from the job passes its barriers by itself.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

from looseknit.errors import UsageError
from looseknit.job.consensus import Consensus
from looseknit.job.datasets import Beginning, Datasets, require_same_streams
from looseknit.job.lone_calls import BY_ALL, NEVER, Call, announce, others_train_on
from looseknit.job.recovery.transfer import turn_away_newcomers
from looseknit.job.worker import Worker
from looseknit.replica import Weights
from looseknit.replica.buffers import Tensors
from looseknit.replica.heap import release_fragments


class Purpose(IntEnum):
    """Most urgent first."""

    DATA = 0
    STRATEGY = 1
    THAW = 2
    STATISTICS = 3
    METRICS = 4
    AVERAGE = 5
    ASSIST = 6
    FINISH = 7


class _Mean(NamedTuple):
    weights: Weights
    buffers: Tensors
    others: frozenset[int] = frozenset()
    """What the other replicas came for."""


class Barriers:
    def __init__(
        self,
        worker: Worker,
        consensus: Consensus,
        datasets: Datasets,
        interrupt: Callable[[bool], None],
    ) -> None:
        """`interrupt` may raise. It is called all through a wait, and with True after it."""
        self._worker, self._group, self._replica = worker, worker.group, worker.replica
        self._consensus, self._interrupt, self.datasets = consensus, interrupt, datasets
        self.steps = 0
        """Taken in this process."""
        self.holding_mean = False
        """Inside `averaged`, when this worker's own weights are set aside."""
        self.lone_call: Call | None = None
        """The `averaged` that it is inside, if no other worker is."""
        self.has_called_alone = False
        self._asked_to_compare, self._steps_before = False, 0
        self._assistants_lead = -NEVER

    @property
    def steps_since_last(self) -> int:
        return self.steps - self._steps_before

    def number_in_step(self) -> int:
        """Once after a lone call: where in `job.steps` that has brought the others by now."""
        lead, self._assistants_lead = self._assistants_lead, -NEVER
        return lead + self.steps

    def request(self, request: Any) -> None:
        if request is not None:
            self._attend(Purpose.STRATEGY, request)

    def compare_data(self, call: Call, beginning: Beginning | None = None) -> None:
        """Any barrier does it, but none may be due before wrong data has been trained on."""
        is_due = self.datasets.uncompared and not self.steps and not self.lone_call
        if is_due and not self._asked_to_compare:
            self._asked_to_compare = True
            require_same_streams(filter(None, self._attend(Purpose.DATA, beginning, call) or ()))

    def thaw(self, names: list[str], call: Call) -> None:
        self._attend(Purpose.THAW, names, call)

    def assist(self) -> None:
        with self._worker.unless_left_out():
            workers = self._arrive(Purpose.ASSIST, self._worker.position.number, BY_ALL)
            self._serve(Purpose(min(worker["purpose"] for worker in workers)), workers, None)
            self._replica.share_weights()

    def gather(self, value: Any, call: Call = BY_ALL) -> list[Any]:
        """The values of the workers that came with one."""
        if self.lone_call and self.lone_call.is_guess:
            raise UsageError(
                "job.averaged() seems to be called on the leader alone, as the others train on, so "
                "there is no mean over workers to take in it. If they have only yet to come to it, "
                "loop over job.epochs or job.steps."
            )
        values = None if self.lone_call else self._attend(Purpose.METRICS, value, call)
        return list(values or self._group.siblings.gather("job.mean", value))

    @contextmanager
    def averaged(self, call: Call) -> Iterator[None]:
        """Lend the model the members' mean. A worker that is apart stands for them all."""
        worker, shares = self._worker, self._worker.policy.shares_gradients
        self._group.siblings.gather("job.averaged", None)
        is_alone = shares and others_train_on(self._group, worker.mixer.rounds)
        mean = None if is_alone else self._attend(Purpose.AVERAGE, None, call)
        if mean is None:
            mean = _Mean((weights := self._replica.weights).blank(), {})
            for fragment in weights.fragments:
                mean.weights.write(fragment, weights.read(fragment))
        if is_alone or (mean.others and Purpose.AVERAGE not in mean.others):
            is_assisted = Purpose.ASSIST in mean.others
            self.lone_call = call._replace(is_guess=call.is_guess and is_assisted)
            self.has_called_alone |= is_assisted
        with self._holding(mean):
            yield

    def finish(self) -> bool:
        """Make the model the members' mean, unless this worker was left out."""
        if (mean := self._attend(Purpose.FINISH, None)) is not None:
            self._replica.buffers.swap(mean.buffers)
            if len(self._group.members) > 1:  # each was checked before it went into the mean
                self._replica.growth.accept()
        return mean is not None

    def average_statistics(self, batches: int, call: Call) -> Tensors:
        return {} if self.lone_call else dict(self._attend(Purpose.STATISTICS, batches, call) or {})

    @contextmanager
    def _holding(self, mean: _Mean) -> Iterator[None]:
        """The storage of `mean` holds the worker's own weights meanwhile."""
        weights = self._replica.weights
        with self._replica.buffers.lending(mean.buffers):
            weights.swap(mean.weights)
            self._replica.share_weights()
            self.holding_mean = True
            try:
                yield
            finally:
                self.holding_mean, self.lone_call = False, None
                weights.swap(mean.weights)
            self._replica.share_weights()

    def _attend(self, purpose: Purpose, value: Any, call: Call = BY_ALL) -> Any:
        """None for a worker that is apart."""
        with self._worker.unless_left_out():
            while not self._worker.apart or not self._worker.policy.spares_members:
                workers = self._arrive(purpose, value, call)
                first = Purpose(min(worker["purpose"] for worker in workers))
                answer = self._serve(first, workers, value if first == purpose else None)
                if first == purpose:
                    if not self.holding_mean:  # it may have mixed while it waited
                        self._replica.share_weights()
                    return answer
        return None

    def _arrive(self, purpose: Purpose, value: Any, call: Call) -> list[dict[str, Any]]:
        worker = self._worker
        self._group.siblings.gather(f"a barrier for {purpose.name.lower()}", None)
        worker.verify()
        if not self.holding_mean:
            self._replica.statistics.repair()
            worker.verify_weights()
        ours = dict(purpose=purpose, value=value, rounds=worker.mixer.rounds, steps=self.steps)
        ours["data"] = self.datasets.uncompared
        if call.passed_after and not worker.policy.shares_gradients:
            announce(self._group, call.passed_after)
        workers = list(self._group.barrier(ours, self._wait).values())
        self._group.own.call = ()
        if all(other["purpose"] != Purpose.STRATEGY for other in workers):
            self._steps_before = self.steps
        for number in (other["value"] for other in workers if other["purpose"] == Purpose.ASSIST):
            self._assistants_lead = max(number - self.steps, self._assistants_lead)
        self._interrupt(True)
        worker.require_enough(self._group.agreed)
        self.datasets.compare([other["data"] for other in workers])
        self._follow(max(other["rounds"] for other in workers))
        return workers

    def _serve(self, purpose: Purpose, workers: list[dict[str, Any]], ours: Any) -> Any:
        values = [worker["value"] for worker in workers if worker["purpose"] == purpose]
        if purpose in (Purpose.DATA, Purpose.METRICS, Purpose.ASSIST):
            return values
        if purpose == Purpose.STATISTICS:
            return self._consensus.mean_buffers(weight=ours or 0)
        self._require_own_weights()
        with self._replica.copies.following():
            if purpose == Purpose.STRATEGY:
                return self._worker.mixer.answer(values[0])
            weights = self._average(workers, in_place=purpose != Purpose.AVERAGE)
            if purpose == Purpose.THAW:
                self._consensus.thaw(name for names in values for name in names)
                return self._worker.mixer.restart(self._replica.weights)
        purposes = [worker["purpose"] for worker in workers]
        for _ in range(self._group.siblings.size):
            purposes.remove(purpose)
        return _Mean(weights, self._consensus.mean_buffers(), frozenset(purposes))

    def _average(self, workers: list[dict[str, Any]], in_place: bool) -> Weights:
        with self._group.working():
            self._worker.mixer.settle([worker["steps"] for worker in workers])
            read, w = self._worker.mixer.contribution()
        own = self._replica.weights
        weights = own if in_place else own.blank()
        release_fragments(own)
        self._consensus.mean_weights(read, w, out=weights)
        release_fragments(own)
        return weights

    def _wait(self, rounds: int) -> None:
        self._interrupt(False)
        self._worker.verify()
        turn_away_newcomers(self._worker)
        self._follow(rounds)

    def _follow(self, rounds: int) -> None:
        if rounds > self._worker.mixer.rounds:
            self._require_own_weights()
        if not self.holding_mean:
            with self._replica.copies.following():
                self._worker.mixer.idle(rounds)

    def _require_own_weights(self) -> None:
        if self.holding_mean:
            raise UsageError(
                f"Worker {self._group.rank} waits inside job.averaged() while others train on. "
                "Call job.mean on every worker, or on none."
            )
