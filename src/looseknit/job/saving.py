"""When a worker writes a checkpoint, and how a job stops on a signal.

Each worker writes its own file, and none waits for another's disk. A worker stands still while its
state streams into a local draft, so no copy is needed, and trains on while that is flushed or
uploaded. Unless they run free, workers save at the same point of their loops, so that the job can
go on exactly as it would have.
"""

import contextlib
import functools
import logging
import signal
import threading
from dataclasses import dataclass

from looseknit.cluster.ledger import Status
from looseknit.cluster.membership import STOPPED, Save
from looseknit.cluster.signals import Stopped, StopSignals
from looseknit.errors import UsageError, WorkerLostError
from looseknit.job.run import Run
from looseknit.job.snapshot import take_snapshot
from looseknit.job.worker import Worker
from looseknit.runs.checkpoints import Draft, Name

log = logging.getLogger(__name__)

_WRITING_SECONDS = 3600.0
_NOT_SAVED = "No checkpoint was saved, and the earlier ones are kept. %s"
_HERE, _PAST = 0, 1


@dataclass(frozen=True)
class Intervals:
    seconds: float
    epochs: int


class Saver:
    def __init__(self, worker: Worker, run: Run, every: Intervals) -> None:
        self.signals = StopSignals()
        self._worker, self._roster = worker, worker.roster
        self._run, self._every = run, every
        self._saved_at = worker.roster.clock.now()
        self._saved_place = (0, 0)
        self._writer: threading.Thread | None = None

    def at_epochs_end(self, last: bool) -> None:
        epoch = self._worker.position.epoch
        if last or epoch % self._every.epochs == 0:
            self._save(number=0)

    def at_finish(self) -> None:
        """So that a script that is run again finds nothing left to train."""
        position, members = self._worker.position, self._roster.members
        averaged = self._worker.strategy._free_running and len(members) > 1
        if averaged or (position.epoch, position.steps) != self._saved_place:
            self._save(number=2 * self._roster.own.saves + 1)

    def between_steps(self, place: list[int]) -> None:
        """`place` rises along the loop, and is equal on workers at the same point of it."""
        roster, own = self._roster, self._roster.own
        if self.signals.received:
            self._ask(wait=True)
        elif roster.is_leader and roster.clock.now() - self._saved_at >= self._every.seconds:
            self._ask(wait=False)
        try:
            while own.saves < len(roster.membership.saves) and self._all_come_to(place):
                self._serve()
        finally:
            own.place = [*place, _PAST]

    def stop_if_asked(self) -> None:
        """For any moment. Free-running workers need not finish a validation, or a wait, first."""
        saves, worker = self._roster.membership.saves, self._worker
        asked = self.signals.received or (saves and saves[-1].signal)
        if asked and worker.apart:
            raise Stopped(asked)
        if asked and worker.strategy._free_running and self._roster.membership.world_size > 1:
            self.between_steps([])

    def rescue(self) -> None:
        """Save from wherever the loop was, without the others."""
        with contextlib.suppress(UsageError):
            self._save(number=2 * len(self._roster.membership.saves) + 1, together=False)
        self.flush()

    def flush(self) -> None:
        if self._writer is not None:
            self._writer.join(_WRITING_SECONDS)

    def _leaves_alone(self) -> bool:
        return self.signals.received == signal.SIGTERM and self._worker.strategy._free_running

    def _ask(self, wait: bool) -> None:
        roster, stop = self._roster, 0 if self._leaves_alone() else self.signals.received
        self._saved_at = roster.clock.now()
        if stop or roster.own.saves == len(roster.membership.saves):
            roster.propose(Save(roster.id, roster.own.saves + 1, stop), wait)

    def _all_come_to(self, place: list[int]) -> bool:
        """Wait here for the others, unless one has gone further and may need this worker to."""
        roster, here = self._roster, [*place, _HERE]
        if self._worker.strategy._free_running:
            return True
        roster.own.place, answer = here, None

        def is_further(other: Status) -> bool:
            ahead = list(other.place) > here or other.rounds > self._worker.mixer.rounds
            return ahead or other.meeting > roster.meetings

        def is_settled() -> bool:
            nonlocal answer
            others = roster.others()
            begun = any(other.saves > roster.own.saves for other in others)
            if begun or all(other.place == here for other in others):
                answer = True
            elif any(map(is_further, others)):
                answer = False
            return answer is not None

        while not roster.wait(is_settled, self._worker.verify):
            roster.give_up_on(lambda other: other.place != here)
        return bool(answer)

    def _serve(self) -> None:
        roster, cluster = self._roster, self._worker.cluster
        request = roster.membership.saves[roster.own.saves]
        roster.own.saves += 1
        roster.hurry()
        self._save(number=2 * roster.own.saves)
        if request.signal or self._leaves_alone():
            self.flush()
            if not self._worker.strategy._free_running:
                with contextlib.suppress(WorkerLostError):
                    roster.meet(None)  # the others may still be reading our links
            cluster.farewell = STOPPED if request.signal else "left on SIGTERM"
            raise Stopped(request.signal or signal.SIGTERM)

    def _save(self, number: int, together: bool = True) -> None:
        worker = self._worker
        self.flush()
        self._saved_at = self._roster.clock.now()
        worker.replica.statistics.repair()
        if not worker.replica.is_sound():
            log.warning("Worker %d saves no checkpoint: it has diverged.", self._roster.rank)
            return
        self._saved_place = (worker.position.epoch, worker.position.steps)
        name = Name(worker.generation, worker.position.epoch, number)
        data = functools.partial(take_snapshot, worker, together or not worker.strategy._lock_step)
        workers = len(self._roster.membership.members) if together else 0
        try:
            draft = self._run.checkpoints.draft(
                name, self._roster.rank, workers, data, self._confirmed()
            )
        except UsageError as error:
            log.warning(_NOT_SAVED, error)
            return
        self._writer = threading.Thread(
            target=self._publish, args=(name, workers, draft), daemon=True
        )
        self._writer.start()

    def _publish(self, name: Name, workers: int, draft: Draft) -> None:
        try:
            draft.publish()
        except UsageError as error:
            log.warning(_NOT_SAVED, error)
            return
        self._roster.own.saved = list(name)
        if workers:
            self._run.checkpoints.prune(self._confirmed())

    def _confirmed(self) -> Name | None:
        """The last that every member has written."""
        saved = min(list(status.saved) for status in [self._roster.own, *self._roster.others()])
        return Name(*saved) if saved else None
