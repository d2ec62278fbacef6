"""When to write a checkpoint: by the clock, by the epoch, and before stopping on a signal."""

import logging
import time
from collections.abc import Callable

from looseknit.cluster import slurm
from looseknit.cluster.fault_settings import FaultSettings
from looseknit.cluster.reports import report
from looseknit.cluster.signals import Stopped, StopSignals
from looseknit.fm.engine import Engine

log = logging.getLogger(__name__)

_BYTES_A_SECOND = 20e6
"""Saving no more than this after epochs takes a few percent of the time."""


class Saver:
    def __init__(
        self, save: Callable[[], None], engine: Engine, faults: FaultSettings, advice: str
    ) -> None:
        self.signals = StopSignals()
        self._save, self._engine, self._faults, self._advice = save, engine, faults, advice
        self._saved_at = time.monotonic()

    def pause(self, completed_epoch: int | None = None) -> None:
        """Every worker calls it at once. It raises `Stopped` if any had a signal."""
        team, waited = self._engine.team, time.monotonic() - self._saved_at
        due = waited >= self._faults.checkpoint_seconds or self._is_due(completed_epoch, waited)
        votes = team.gather([self.signals.received, due])
        signal = max(signal for signal, _ in votes)
        if signal or any(due for _, due in votes):
            self._save()
            self._saved_at = time.monotonic()
        if signal:
            stop = Stopped(signal)
            if not report(stopped=stop.signal, advice=self._advice) and team.rank == 0:
                log.warning("Stopped by %s. %s", stop.signal.name, self._advice)
                slurm.requeue_after(stop.signal)
            raise stop

    def _is_due(self, epoch: int | None, waited: float) -> bool:
        if epoch is None:
            return False
        if "checkpoint_epochs" in self._faults.model_fields_set:
            return epoch % self._faults.checkpoint_epochs == 0
        # All workers write to one folder.
        return waited * _BYTES_A_SECOND >= self._engine.model.nbytes * self._engine.team.size
