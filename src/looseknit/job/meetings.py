"""Where workers meet, and why none waits for a meeting that the others will not come to.

A worker that wants to meet waits for all the others to want any meeting at all. The most urgent
purpose is served by everyone, and those who came for another then meet again. So a worker that
has run out of batches, or has finished, still takes part in whatever the others need.

A worker that is apart from the job has its meetings by itself.
"""

import logging
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from looseknit.errors import UsageError
from looseknit.job.consensus import Buffers, Consensus
from looseknit.job.worker import Worker

log = logging.getLogger(__name__)


class Purpose(IntEnum):
    """Most urgent first."""

    STRATEGY = 0
    STATISTICS = 1
    METRICS = 2
    AVERAGE = 3
    FINISH = 4


class Meetings:
    def __init__(self, worker: Worker, consensus: Consensus, interrupt: Callable[[], None]) -> None:
        """`interrupt` is called again and again during a wait, and may raise."""
        self._worker, self._roster = worker, worker.roster
        self._consensus, self._interrupt = consensus, interrupt
        self.steps = 0
        """Taken in this process."""
        self.holding_mean = False
        """Inside `averaged`, when this worker's own weights are set aside."""
        self.data = ""
        """The fingerprint of this worker's first loader."""
        self._data_compared = False

    def request(self, request: Any) -> None:
        if request is not None:
            self._attend(Purpose.STRATEGY, request)

    def gather(self, value: Any) -> list[Any]:
        """The values of the workers that came with one."""
        return list(self._attend(Purpose.METRICS, value) or [value])

    def average(self) -> Buffers:
        """Leave the mean weights in the scratch vector, and return the mean buffers."""
        buffers = self._attend(Purpose.AVERAGE, None)
        if buffers is None:
            self._worker.weights.read()
        return dict(buffers or {})

    def finish(self) -> Buffers | None:
        """As `average`, or None if this worker was left out."""
        return self._attend(Purpose.FINISH, None)

    def average_statistics(self, batches: int) -> Buffers:
        return dict(self._attend(Purpose.STATISTICS, batches) or {})

    def _attend(self, purpose: Purpose, value: Any) -> Any:
        """None for a worker that is apart."""
        with self._worker.unless_left_out():
            while not self._worker.apart or self._worker.strategy._lock_step:
                workers = self._meet(purpose, value)
                first = Purpose(min(worker["purpose"] for worker in workers))
                result = self._serve(first, workers, value if first == purpose else None)
                if first == purpose:
                    return result
        return None

    def _meet(self, purpose: Purpose, value: Any) -> list[dict[str, Any]]:
        worker = self._worker
        worker.verify()
        if not self.holding_mean:
            worker.verify_weights()
        ours = dict(purpose=purpose, value=value, rounds=worker.mixer.rounds, steps=self.steps)
        workers = list(self._roster.meet(ours | {"data": self.data}, self._wait).values())
        self._interrupt()
        worker.require_enough(self._roster.version)
        self._compare_data([other["data"] for other in workers])
        self._follow(max(other["rounds"] for other in workers))
        return workers

    def _serve(self, purpose: Purpose, workers: list[dict[str, Any]], ours: Any) -> Any:
        values = [worker["value"] for worker in workers if worker["purpose"] == purpose]
        if purpose == Purpose.METRICS:
            return values
        if purpose == Purpose.STATISTICS:
            return self._consensus.mean_buffers(weight=ours or 0)
        self._require_own_weights()
        if purpose == Purpose.STRATEGY:
            return self._worker.mixer.answer(values[0])
        self._worker.mixer.settle([worker["steps"] for worker in workers])
        self._consensus.mean_weights(self._worker.mixer.contribution)
        return self._consensus.mean_buffers()

    def _compare_data(self, fingerprints: list[str]) -> None:
        if self._data_compared or not all(fingerprints):
            return
        self._data_compared = True
        if len(set(fingerprints)) > 1:
            log.warning(
                "The workers gave job.loader different data (%s), so their shares overlap or leave "
                "gaps. Seed any random split alike; for a worker's own data, use a DataLoader.",
                "; ".join(list(dict.fromkeys(fingerprints))[:2]),
            )

    def _wait(self, rounds: int) -> None:
        self._interrupt()
        self._worker.verify()
        self._follow(rounds)

    def _follow(self, rounds: int) -> None:
        if rounds > self._worker.mixer.rounds:
            self._require_own_weights()
        if not self.holding_mean:
            self._worker.mixer.idle(rounds)

    def _require_own_weights(self) -> None:
        if self.holding_mean:
            raise UsageError(
                f"Worker {self._roster.rank} waits inside job.averaged() while others train on. "
                "Call job.mean on every worker, or on none."
            )
