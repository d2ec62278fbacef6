"""Where workers meet, and why none waits for a meeting that the others will not come to.

A worker that wants to meet waits for all the others to want any meeting at all. The most urgent
purpose is served by everyone, and those who came for another then meet again. So a worker that
has run out of batches, or has finished, still takes part in whatever the others need.
"""

import logging
from enum import IntEnum
from typing import Any

from looseknit.cluster.cluster import Cluster
from looseknit.errors import UsageError, WorkerLostError
from looseknit.job.consensus import Buffers, Consensus
from looseknit.strategies.base import Mixer

log = logging.getLogger(__name__)


class Purpose(IntEnum):
    """Most urgent first."""

    STRATEGY = 0
    STATISTICS = 1
    METRICS = 2
    AVERAGE = 3
    FINISH = 4


class Meetings:
    def __init__(self, cluster: Cluster, mixer: Mixer, consensus: Consensus) -> None:
        self._cluster, self._mixer, self._consensus = cluster, mixer, consensus
        self.steps = 0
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
        return list(self._attend(Purpose.METRICS, value))

    def average(self, purpose: Purpose = Purpose.AVERAGE) -> Buffers:
        """Leave the mean weights in the scratch vector, and return the mean buffers."""
        return dict(self._attend(purpose, None))

    def average_statistics(self, batches: int) -> Buffers:
        return dict(self._attend(Purpose.STATISTICS, batches))

    def _attend(self, purpose: Purpose, value: Any) -> Any:
        while True:
            ours = dict(purpose=purpose, value=value, rounds=self._mixer.rounds, steps=self.steps)
            workers = list(
                self._cluster.roster.meet(ours | {"data": self.data}, self._idle).values()
            )
            if self._mixer.lock_step and len(workers) < self._cluster.size:
                raise WorkerLostError(self._cluster.losses())
            self._compare_data([worker["data"] for worker in workers])
            self._idle(max(worker["rounds"] for worker in workers))
            first = Purpose(min(worker["purpose"] for worker in workers))
            result = self._serve(first, workers, value if first == purpose else None)
            if first == purpose:
                return result

    def _serve(self, purpose: Purpose, workers: list[dict[str, Any]], ours: Any) -> Any:
        values = [worker["value"] for worker in workers if worker["purpose"] == purpose]
        if purpose == Purpose.METRICS:
            return values
        if purpose == Purpose.STATISTICS:
            return self._consensus.mean_buffers(weight=ours or 0)
        self._require_own_weights()
        if purpose == Purpose.STRATEGY:
            return self._mixer.answer(values[0])
        self._mixer.settle([worker["steps"] for worker in workers])
        self._consensus.mean_weights(self._mixer.contribution)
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

    def _idle(self, rounds: int) -> None:
        if rounds > self._mixer.rounds:
            self._require_own_weights()
        if not self.holding_mean:
            self._mixer.idle(rounds)

    def _require_own_weights(self) -> None:
        if self.holding_mean:
            raise UsageError(
                f"Worker {self._cluster.rank} waits inside job.averaged() while others train on. "
                "Call job.mean on every worker, or on none."
            )
