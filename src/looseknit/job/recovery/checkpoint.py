"""When a worker writes a checkpoint, and how a job stops on a signal.

Each replica writes its own file, and none waits for another's disk. A worker stands still while its
state streams into a local draft, so no copy is needed, and trains on while that is flushed or
uploaded. Unless they run free, workers save at the same point of their loops, so that the job can
go on exactly as it would have.
"""

import contextlib
import logging
import signal
from dataclasses import dataclass

from looseknit.cluster.control.events import STOPPED, Save
from looseknit.cluster.control.membership import Membership
from looseknit.cluster.control.status import Status
from looseknit.cluster.signals import Stopped, StopSignals
from looseknit.errors import UsageError, WorkerLostError
from looseknit.job.recovery.snapshot import snapshot_of
from looseknit.job.run import Run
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


class Checkpointer:
    def __init__(self, worker: Worker, run: Run, every: Intervals) -> None:
        self.signals = StopSignals()
        self._worker, self._group = worker, worker.group
        self._run, self._every = run, every
        self._saved_at = worker.group.now()
        self._saved_place = (0, 0, 0)
        self._is_writing = False

    def at_epochs_end(self, last: bool) -> None:
        epoch = self._worker.position.epoch
        if last or epoch % self._every.epochs == 0:
            self._save(number=0)

    def at_finish(self) -> None:
        """So that a script that is run again finds nothing left to train."""
        averaged = not self._worker.policy.aligns_checkpoints and len(self._group.counterparts) > 1
        if averaged or self._place() != self._saved_place:
            self._save(number=2 * self._group.own.saves + 1)

    def between_steps(self, place: list[int]) -> None:
        """`place` rises along the loop, and is equal on workers at the same point of it."""
        group, own = self._group, self._group.own
        if self.signals.received:
            self._ask(wait=True)
        elif group.is_leader and group.now() - self._saved_at >= self._every.seconds:
            self._ask(wait=False)
        try:
            while own.saves < (known := group.known_to_replica()).saves and self._all_come_to(
                place
            ):
                self._serve(known)
        finally:
            own.place = [*place, _PAST]

    def stop_if_asked(self, with_siblings: bool = False) -> None:
        """For any moment. Free-running workers need not finish a validation, or a wait, first.

        A replica of several can stop only at a place that all of them come to.
        """
        worker, group, siblings = self._worker, self._group, self._group.siblings
        group.refresh()
        asked = self.signals.received or group.membership.stop
        if asked and worker.apart:
            raise Stopped(asked)
        runs_free = (
            not worker.policy.aligns_checkpoints and group.membership.world_size > siblings.size
        )
        if (
            runs_free
            and (with_siblings or siblings.size == 1)
            and any(siblings.gather("a stop", asked))
        ):
            self.between_steps([])

    def rescue(self) -> None:
        """Save from wherever the loop was, without the others."""
        with contextlib.suppress(UsageError):
            self._save(number=2 * self._group.membership.saves + 1, together=False)
        self.flush()

    def flush(self) -> None:
        self._group.runtime.wait(lambda: not self._is_writing, _WRITING_SECONDS)

    def _place(self) -> tuple[int, int, int]:
        position = self._worker.position
        return position.epoch, position.number, position.steps

    def _leaves_alone(self) -> bool:
        return self.signals.received == signal.SIGTERM and self._worker.policy.keeps_own_pace

    def _ask(self, wait: bool) -> None:
        group, stop = self._group, 0 if self._leaves_alone() else self.signals.received
        self._saved_at = group.now()
        if stop or group.own.saves == group.membership.saves:
            group.propose(Save(group.own.saves + 1, stop), group.limits.timeout if wait else 0)

    def _all_come_to(self, place: list[int]) -> bool:
        """Wait here for the others, unless one has gone further and may need this worker to."""
        group, here = self._group, [*place, _HERE]
        if not self._worker.policy.aligns_checkpoints:
            return True
        group.own.place, answer = here, None

        def is_further(other: Status) -> bool:
            ahead = list(other.place) > here or other.rounds > self._worker.mixer.rounds
            return ahead or other.barrier > group.barriers

        def is_settled() -> bool:
            nonlocal answer
            others = group.others()
            begun = any(other.saves > group.own.saves for other in others)
            if begun or all(other.place == here for other in others):
                answer = True
            elif any(map(is_further, others)):
                answer = False
            return answer is not None

        group.own.waiting = True
        group.hurry()
        try:
            group.await_members(is_settled, self._worker.verify)
        finally:
            group.own.waiting = False
        return bool(answer)

    def _serve(self, known: Membership) -> None:
        group = self._group
        group.own.saves += 1
        known = group.membership if self._worker.policy.aligns_checkpoints else known
        stop = known.stop if group.own.saves == known.saves else 0
        group.hurry()
        self._save(number=2 * group.own.saves)
        if stop or any(group.siblings.gather("saving", self._leaves_alone())):
            self.flush()
            if self._worker.policy.aligns_checkpoints:
                with contextlib.suppress(WorkerLostError):
                    group.barrier(None)  # the others may still be reading our links
            group.farewell = STOPPED if stop else "left on SIGTERM"
            raise Stopped(stop or signal.SIGTERM)

    def _save(self, number: int, together: bool = True) -> None:
        worker = self._worker
        self.flush()
        self._saved_at = self._group.now()
        worker.replica.statistics.repair()
        if not worker.is_sound():
            log.warning("Worker %d saves no checkpoint: it has diverged.", self._group.rank)
            return
        self._saved_place = self._place()
        name = Name(worker.generation, worker.position.epoch, number)
        replica, workers = (
            self._group.rank // self._group.siblings.size,
            self._group.replicas * together,
        )
        try:
            with snapshot_of(worker, together or worker.policy.spares_members) as data:
                if data is None:
                    self._group.own.saved = list(name)
                    return
                draft = self._run.checkpoints.draft(name, replica, workers, data, self._confirmed())
        except UsageError as error:
            log.warning(_NOT_SAVED, error)
            return
        self._is_writing = True
        self._group.runtime.spawn(lambda: self._publish(name, workers, draft))

    def _publish(self, name: Name, workers: int, draft: Draft) -> None:
        try:
            draft.publish()
            self._group.own.saved = list(name)
            if workers:
                self._run.checkpoints.prune(self._confirmed())
        except UsageError as error:
            log.warning(_NOT_SAVED, error)
        finally:
            self._is_writing = False
            self._group.runtime.notify()

    def _confirmed(self) -> Name | None:
        """The last that every member has written."""
        saved = min(list(status.saved) for status in [self._group.own, *self._group.others()])
        return Name(*saved) if saved else None
