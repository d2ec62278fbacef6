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
from looseknit.job.recovery.transfer import turn_away_newcomers
from looseknit.job.worker import Worker
from looseknit.replica import Weights
from looseknit.replica.buffers import Tensors
from looseknit.replica.heap import release_fragments


class Purpose(IntEnum):
    """Most urgent first."""

    DATA = 0
    STRATEGY = 1
    STATISTICS = 2
    METRICS = 3
    AVERAGE = 4
    FINISH = 5


class _Mean(NamedTuple):
    weights: Weights
    buffers: Tensors


class Barriers:
    def __init__(
        self,
        worker: Worker,
        consensus: Consensus,
        datasets: Datasets,
        interrupt: Callable[[], None],
    ) -> None:
        """`interrupt` is called again and again during a wait, and may raise."""
        self._worker, self._group, self._replica = worker, worker.group, worker.replica
        self._consensus, self._interrupt, self.datasets = consensus, interrupt, datasets
        self.steps = 0
        """Taken in this process."""
        self.holding_mean = False
        """Inside `averaged`, when this worker's own weights are set aside."""
        self._asked_to_compare = False

    def request(self, request: Any) -> None:
        if request is not None:
            self._attend(Purpose.STRATEGY, request)

    def compare_data(self, beginning: Beginning | None = None) -> None:
        """Any barrier does it, but none may be due before wrong data has been trained on."""
        if self.datasets.uncompared and not self.steps and not self._asked_to_compare:
            self._asked_to_compare = True
            require_same_streams(filter(None, self._attend(Purpose.DATA, beginning) or ()))

    def gather(self, value: Any) -> list[Any]:
        """The values of the workers that came with one."""
        return list(self._attend(Purpose.METRICS, value) or [value])

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Lend the model the members' mean. A worker that is apart stands for them all."""
        mean, weights = self._attend(Purpose.AVERAGE, None), self._replica.weights
        if mean is None:
            mean = _Mean(weights.blank(), {})
            for fragment in weights.fragments:
                mean.weights.write(fragment, weights.read(fragment))
        with self._holding(mean):
            yield

    def finish(self) -> bool:
        """Make the model the members' mean, unless this worker was left out."""
        if (mean := self._attend(Purpose.FINISH, None)) is not None:
            self._replica.buffers.swap(mean.buffers)
            if len(self._group.members) > 1:  # each was checked before it went into the mean
                self._replica.growth.accept()
        return mean is not None

    def average_statistics(self, batches: int) -> Tensors:
        return dict(self._attend(Purpose.STATISTICS, batches) or {})

    @contextmanager
    def _holding(self, mean: _Mean) -> Iterator[None]:
        """The storage of `mean` holds the worker's own weights meanwhile."""
        weights = self._replica.weights
        with self._replica.buffers.lending(mean.buffers):
            weights.swap(mean.weights)
            self.holding_mean = True
            try:
                yield
            finally:
                self.holding_mean = False
                weights.swap(mean.weights)

    def _attend(self, purpose: Purpose, value: Any) -> Any:
        """None for a worker that is apart."""
        with self._worker.unless_left_out():
            while not self._worker.apart or not self._worker.policy.spares_members:
                workers = self._arrive(purpose, value)
                first = Purpose(min(worker["purpose"] for worker in workers))
                if first == purpose:
                    return self._serve(first, workers, value)
                self._serve(first, workers, None)
        return None

    def _arrive(self, purpose: Purpose, value: Any) -> list[dict[str, Any]]:
        worker = self._worker
        worker.verify()
        if not self.holding_mean:
            self._replica.statistics.repair()
            worker.verify_weights()
        ours = dict(purpose=purpose, value=value, rounds=worker.mixer.rounds, steps=self.steps)
        ours["data"] = self.datasets.uncompared
        workers = list(self._group.barrier(ours, self._wait).values())
        self._interrupt()
        worker.require_enough(self._group.agreed)
        self.datasets.compare([other["data"] for other in workers])
        self._follow(max(other["rounds"] for other in workers))
        return workers

    def _serve(self, purpose: Purpose, workers: list[dict[str, Any]], ours: Any) -> Any:
        values = [worker["value"] for worker in workers if worker["purpose"] == purpose]
        if purpose in (Purpose.DATA, Purpose.METRICS):
            return values
        if purpose == Purpose.STATISTICS:
            return self._consensus.mean_buffers(weight=ours or 0)
        self._require_own_weights()
        with self._replica.copies.following():
            if purpose == Purpose.STRATEGY:
                return self._worker.mixer.answer(values[0])
            return self._average(workers, for_good=purpose == Purpose.FINISH)

    def _average(self, workers: list[dict[str, Any]], for_good: bool) -> _Mean:
        with self._group.working():
            self._worker.mixer.settle([worker["steps"] for worker in workers])
            read, w = self._worker.mixer.contribution()
        own = self._replica.weights
        weights = own if for_good else own.blank()
        release_fragments(own)
        self._consensus.mean_weights(read, w, out=weights)
        release_fragments(own)
        return _Mean(weights, self._consensus.mean_buffers())

    def _wait(self, rounds: int) -> None:
        self._interrupt()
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
