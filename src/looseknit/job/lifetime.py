"""One worker's way into a job, and out of it."""

import logging
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from looseknit.cluster import slurm
from looseknit.cluster.control.pulse import Reading
from looseknit.cluster.group import NotAMemberError
from looseknit.cluster.process_groups import explain
from looseknit.cluster.reports import LeftOutError, is_orphan, own_life, report, report_error
from looseknit.cluster.signals import Stopped
from looseknit.errors import InputLostError, LooseknitError, UsageError, WorkerLostError
from looseknit.job.activity import ActivityLog
from looseknit.job.agreement import describe_optimizers, require_agreement, warn_of
from looseknit.job.barriers import Barriers
from looseknit.job.consensus import Consensus
from looseknit.job.datasets import Datasets
from looseknit.job.epoch_loop import EpochLoop
from looseknit.job.job import Job
from looseknit.job.parallelism import within_replica
from looseknit.job.recovery import head_start, transfer
from looseknit.job.recovery.checkpoint import Checkpointer, Intervals
from looseknit.job.recovery.resume import Resumption
from looseknit.job.replica_loss import as_replicas_loss, follow_replica
from looseknit.job.run import Run
from looseknit.job.states import Occurrence
from looseknit.job.status_file import showing_status
from looseknit.job.step_loop import StepLoop
from looseknit.job.tracker import LoopTracker
from looseknit.job.worker import TooFewWorkersError, Worker

log = logging.getLogger(__name__)

_UNREACHABLE = "Check the firewall between the hosts, with `looseknit doctor`."


class Lifetime:
    def __init__(self, worker: Worker, run: Run | None, intervals: Intervals) -> None:
        self._worker, self._group = worker, worker.group
        self._run, self._checkpointer, self._held = run, None, ExitStack()
        if run:
            run.attach(worker)
            self._checkpointer = Checkpointer(worker, run, intervals)
        self._consensus = Consensus(worker.replica, worker.group)
        interrupt = self._checkpointer.stop_if_asked if self._checkpointer else lambda _: None
        self._barriers = Barriers(worker, self._consensus, Datasets(worker, run), interrupt)
        self._tracker = LoopTracker(worker, self._barriers, self._checkpointer)
        self._epochs = EpochLoop(worker, self._barriers, self._tracker, self._checkpointer)
        self._steps = StepLoop(worker, self._barriers, self._tracker)
        self._occupied = self._training = False
        self._activity: ActivityLog | None = None
        self._showing, self._module = ExitStack(), worker.replica.module
        follow_replica(worker)

    @contextmanager
    def job(self) -> Iterator[Job]:
        with self._held, self._showing:
            self._held.callback(self._consensus.close)
            try:
                self._enter()
                self._module = self._wrap()
                loops = self._tracker, self._epochs, self._steps
                job = Job(self._module, self._worker, self._barriers, *loops, self._run)
                if self._checkpointer:
                    self._held.callback(self._checkpointer.flush)
                    self._held.enter_context(self._checkpointer.signals.caught())
                self._group.meter.start()
                if self._run:
                    self._activity = ActivityLog(self._worker, self._run)
                    self._activity.write()
                    self._held.callback(self._activity.write)
                    self._showing.enter_context(showing_status(self._group, self._run))
                self._training = True
                yield job
                self._finish()
                if self._checkpointer:
                    self._checkpointer.signals.leave_to_next_job()
            except Stopped as stop:
                self._announce(stop)
                raise
            except Exception as error:
                if not (self._worker.is_founder or self._barriers.steps):  # the job lost nothing
                    self._group.farewell = f"could not join: {type(error).__name__}"
                if (outcome := self._salvage(as_replicas_loss(self._worker, error))) is error:
                    raise
                raise outcome from None if isinstance(error, LooseknitError) else error

    def before_step(self) -> None:
        worker, run = self._worker, self._run
        if run and run.was_finished and not (worker.reads_steps or self._epochs.counts_epochs):
            raise UsageError(
                f"{run.session.out.path} holds a finished run, and this loop would train it all "
                "over again. Name a new folder, or count with job.epochs or job.steps."
            )
        if self._group.founders > 1 and not getattr(self._module, "was_called", True):
            raise UsageError(
                "Under allreduce, and within a replica that is not sharded, workers share their "
                "gradients through job.model. Call job.model(x) in the loop, not model(x)."
            )
        worker.replica.growth.before_step()

    def after_step(self) -> None:
        if self._barriers.holding_mean:
            raise UsageError("optimizer.step() was called inside job.averaged(). Move it out.")
        self._tracker.after_step()
        if self._activity:
            self._activity.write_if_due()

    def _wrap(self) -> nn.Module:
        worker = self._worker
        if worker.policy.shares_gradients:
            return worker.mixer.wrap(worker.replica.module, self._held)
        return within_replica(worker.replica)

    def _enter(self) -> None:
        worker, strategy = self._worker, self._worker.strategy
        lock_step = not worker.policy.spares_members
        if worker.min_workers > self._group.founders:
            raise UsageError(
                f"At least {worker.min_workers} workers are asked for, but the job starts with "
                f"{self._group.founders}. Lower --min-workers."
            )
        if lock_step and 0 < worker.min_workers < self._group.founders:
            raise UsageError(f"{strategy.name} needs every worker. Leave --min-workers out.")
        if lock_step and self._group.rank >= self._group.founders:
            raise UsageError(f"No worker can join under {strategy.name}. Resume with more workers.")
        try:
            self._found()
        except NotAMemberError:
            if lock_step:
                raise
            self._join()
        advice, patience = self._run and self._run.session.advice, self._group.limits.patience
        report(began=True, lock_step=lock_step, advice=advice, patience=patience)

    def _found(self) -> None:
        worker, group = self._worker, self._group
        steps = group.barrier(worker.position.steps)
        worker.require_enough(self._group.agreed)
        group.require_quorum(_UNREACHABLE)
        if not self._group.alone:
            require_agreement(group, worker.facts)
            head_start.catch_up(worker, steps)
            if warn_of(group, describe_optimizers(worker.replica.optimizers)):
                worker.setup.rates = {}
        worker.token = next(iter(self._group.barrier(uuid.uuid4().hex).values()))
        self._consensus.start_from_first_worker()
        with ExitStack() as files:
            mixer_state = self._resume(self._run, files) if self._run else None
            worker.require_enough(self._group.agreed)
            worker.start_mixer(mixer_state)
        self._group.report_rounds(worker.mixer.rounds)
        worker.note_state_loaded()

    def _resume(self, run: Run, files: ExitStack) -> Mapping[str, Any] | None:
        self._occupy(run)
        run.find()
        mixer_state = head_start.unless_older(
            self._worker, Resumption(self._worker, run, files).restore
        )
        run.begin()
        return mixer_state

    def _join(self) -> None:
        self._worker.is_founder = False
        self._tracker.rejoin_if_left_out()
        if run := self._run:
            self._occupy(run)
            run.session.overwrite &= not own_life()
            run.join()

    def _occupy(self, run: Run) -> None:
        if not self._occupied:
            self._held.enter_context(run.session.locked(self._worker.token, self._group.rank))
            self._occupied = True

    def _finish(self) -> None:
        worker = self._worker
        unit, more = (
            ("epochs", more) if (more := self._epochs.excess()) else ("steps", self._steps.excess())
        )
        if self._run and worker.is_founder and more:
            raise UsageError(
                f"{self._run.session.out.path} has already trained for {more} more {unit} than "
                "this script asks for. Begin a new run in another folder."
            )
        # The last average is not one of a repeatable strategy's steps, so those save before it.
        if worker.policy.aligns_checkpoints:
            self._save_last()
        while not self._average_for_good():
            pass
        if not worker.policy.aligns_checkpoints:
            self._save_last()
        if worker.replica.has_diverged():
            raise LooseknitError(
                "Training diverged: weights or buffers exploded, or are not finite. There is no "
                "model. Lower the learning rate or clip the gradient, and check the data."
            )
        try:
            self._write_outcome()
        except NotAMemberError as error:
            raise LeftOutError(str(error)) from None
        worker.note(Occurrence.AVERAGED_FOR_GOOD)
        membership = self._group.membership
        ranks = [self._group.agreed.ranks[worker] for worker in self._group.members]
        # Without a run folder, it is the leader's script that keeps the model.
        report(finished=ranks, needed=[] if self._run else ranks[:1], crashed=membership.crashes())

    def _average_for_good(self) -> bool:
        """False if it must be done again, as this worker or its side was cut off from the job."""
        worker, group = self._worker, self._group
        self._tracker.rejoin_if_left_out()
        if worker.is_behind_its_state and self._epochs.has_epochs_left():
            raise LeftOutError(
                f"Worker {group.rank} ended its loop while it was left out, and the others train "
                "on. Decide to stop early only while job.is_live."
            )
        worker.note(Occurrence.REACHED_POSITION)
        if not self._barriers.finish():
            return False
        if group.agreed.has_quorum or not worker.policy.spares_members:
            return True
        with worker.unless_left_out():
            group.require_quorum(self._without_quorum())
            transfer.admit_returning(worker)
        return False

    def _write_outcome(self) -> None:
        group = self._group
        if self._checkpointer:
            self._checkpointer.flush()
        group.meter.read_losses()
        said = group.barrier([self._barriers.steps > 0, group.readings.own()])
        group.readings.conclude({w: Reading.decode(plain) for w, (_, plain) in said.items()})
        group.require_quorum(self._without_quorum())
        if self._activity:
            self._activity.write()
        self._showing.close()  # the folder may move
        if self._run:
            self._run.finish(trained=any(trained for trained, _ in said.values()))

    def _without_quorum(self) -> str:
        advice = f" If they are gone: {self._run.session.advice}" if self._run else ""
        return f"The others may have finished the job, so this side gives no model.{advice}"

    def _save_last(self) -> None:
        if self._checkpointer and not self._worker.apart:
            self._tracker.skip_what_is_left()
            self._checkpointer.at_finish()

    def _salvage(self, error: Exception) -> BaseException:
        """Save if that helps, and return what to raise."""
        worker, checkpointer, lock_step = (
            self._worker,
            self._checkpointer,
            not self._worker.policy.spares_members,
        )
        lost = explain(self._group, error) if lock_step else error
        stop = (
            checkpointer.signals.received if checkpointer else 0
        )  # it may have ended a loader process too
        input_lost = isinstance(error, InputLostError)
        if not isinstance(lost, WorkerLostError) and not stop and not input_lost:
            return error
        worth_it = not lock_step or stop or input_lost
        if worker.group.siblings.size > 1:  # all of them must be here
            worth_it = isinstance(error, TooFewWorkersError)
        if checkpointer and worth_it and self._training and not worker.apart and not is_orphan():
            checkpointer.rescue()
        if stop:
            self._announce(stopped := Stopped(stop))
            return stopped
        if not isinstance(lost, WorkerLostError):
            return InputLostError(f"{error} {self._run.session.advice}") if self._run else error
        if not isinstance(lost, LeftOutError):
            advice = "To be able to resume, give `distribute` a `run` folder."
            may_go_on = not lock_step and not self._group.membership.has_quorum
            kind = LeftOutError if may_go_on else WorkerLostError
            lost = kind(f"{lost} {self._run.session.advice if self._run else advice}")
        report_error(lost)
        return lost

    def _announce(self, stop: Stopped) -> None:
        assert self._run is not None
        self._group.farewell = self._group.farewell or f"left on {stop.signal.name}"
        if not report(stopped=stop.signal, advice=self._run.session.advice):
            log.warning("Stopped by %s. %s", stop.signal.name, self._run.session.advice)
            self._group.on_last_out = lambda: slurm.requeue_after(stop.signal)
