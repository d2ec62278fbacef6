"""One worker's way into a job, and out of it."""

import logging
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from looseknit.cluster import slurm
from looseknit.cluster.reports import LeftOutError, is_orphan, own_life, report, report_error
from looseknit.cluster.roster import NotAMemberError
from looseknit.cluster.signals import Stopped
from looseknit.errors import InputLostError, LooseknitError, UsageError, WorkerLostError
from looseknit.job import handover
from looseknit.job.agreement import describe_optimizer, require_agreement, warn_of
from looseknit.job.consensus import Consensus
from looseknit.job.course import Course
from looseknit.job.datasets import Datasets
from looseknit.job.job import Job
from looseknit.job.logbook import Logbook
from looseknit.job.meetings import Meetings
from looseknit.job.resuming import Resumption
from looseknit.job.run import Run
from looseknit.job.saving import Intervals, Saver
from looseknit.job.worker import Worker

log = logging.getLogger(__name__)


class Lifetime:
    def __init__(self, worker: Worker, run: Run | None, intervals: Intervals) -> None:
        self._worker, self._cluster, self._roster = worker, worker.cluster, worker.roster
        self._run, self._saver, self._held = run, None, ExitStack()
        if run:
            run.attach(worker)
            self._saver = Saver(worker, run, intervals)
        self._consensus = Consensus(worker.replica, worker.cluster)
        interrupt = self._saver.stop_if_asked if self._saver else lambda: None
        self._meetings = Meetings(worker, self._consensus, Datasets(worker, run), interrupt)
        self._course = Course(worker, self._meetings, self._saver)
        self._occupied = self._training = False
        self._logbook: Logbook | None = None

    @contextmanager
    def job(self) -> Iterator[Job]:
        with self._held:
            self._held.callback(self._consensus.close)
            try:
                self._enter()
                job = Job(self._worker, self._meetings, self._course, self._run)
                if self._saver:
                    self._held.callback(self._saver.flush)
                    self._held.enter_context(self._saver.signals.caught())
                self._roster.meter.start()
                if self._run:
                    self._logbook = Logbook(self._worker, self._run)
                    self._logbook.write()
                    self._held.callback(self._logbook.write)
                self._training = True
                yield job
                self._finish()
                job._over = True
                if self._saver:
                    self._saver.signals.leave_to_next_job()
            except Stopped as stop:
                self._announce(stop)
                raise
            except Exception as error:
                if not (self._worker.is_founder or self._meetings.steps):  # the job lost nothing
                    self._cluster.farewell = f"could not join: {type(error).__name__}"
                if (outcome := self._salvage(error)) is error:
                    raise
                raise outcome from None if isinstance(error, LooseknitError) else error

    def before_step(self) -> None:
        worker, run = self._worker, self._run
        if run and run.was_finished and not (worker.reads_steps or self._course.counts_epochs):
            raise UsageError(
                f"{run.session.out.path} holds a finished run, and this loop would train it all "
                "over again. Name a new folder, or count with job.epochs or job.step."
            )
        worker.replica.growth.before_step()

    def after_step(self) -> None:
        if self._meetings.holding_mean:
            raise UsageError("optimizer.step() was called inside job.averaged(). Move it out.")
        self._course.after_step()
        if self._logbook:
            self._logbook.write_if_due()

    def _enter(self) -> None:
        worker, strategy = self._worker, self._worker.strategy
        if worker.min_workers > self._roster.founders:
            raise UsageError(
                f"At least {worker.min_workers} workers are asked for, but the job starts with "
                f"{self._roster.founders}. Lower --min-workers."
            )
        if strategy._lock_step and 0 < worker.min_workers < self._roster.founders:
            raise UsageError(f"{strategy.name} needs every worker. Leave --min-workers out.")
        if strategy._lock_step and self._roster.rank >= self._roster.founders:
            raise UsageError(f"No worker can join under {strategy.name}. Resume with more workers.")
        try:
            self._found()
        except NotAMemberError:
            if strategy._lock_step:
                raise
            self._join()
        if not worker.entering:
            self._course.enter()
        advice, patience = self._run and self._run.session.advice, self._cluster.patience
        report(began=True, lock_step=strategy._lock_step, advice=advice, patience=patience)

    def _found(self) -> None:
        worker, cluster = self._worker, self._cluster
        cluster.assemble()
        worker.require_enough(self._roster.version)
        if not self._roster.alone:
            require_agreement(cluster, worker.facts)
            if warn_of(cluster, describe_optimizer(worker.replica.optimizer)):
                worker.setup.rates = {}
        worker.token = next(iter(self._roster.meet(uuid.uuid4().hex).values()))
        self._consensus.start_from_first_worker()
        with ExitStack() as files:
            mixer_state = self._resume(self._run, files) if self._run else None
            worker.require_enough(self._roster.version)
            worker.start_mixer(mixer_state)
        self._roster.report_rounds(worker.mixer.rounds)

    def _resume(self, run: Run, files: ExitStack) -> Mapping[str, Any] | None:
        self._occupy(run)
        run.find()
        mixer_state = Resumption(self._worker, run, files).restore()
        run.begin()
        return mixer_state

    def _join(self) -> None:
        self._worker.is_founder = False
        handover.join(self._worker, self._course.stop_if_asked)
        if run := self._run:
            self._occupy(run)
            run.session.overwrite &= not own_life()
            run.join()

    def _occupy(self, run: Run) -> None:
        if not self._occupied:
            self._held.enter_context(run.session.locked(self._worker.token, self._roster.rank))
            self._occupied = True

    def _finish(self) -> None:
        worker = self._worker
        if self._run and worker.is_founder and (more := self._course.epochs_beyond_the_loop()):
            raise UsageError(
                f"{self._run.session.out.path} has already trained for {more} more epochs than "
                "this script asks for. Begin a new run in another folder."
            )
        # The last average is not one of a repeatable strategy's steps, so those save before it.
        if not worker.strategy._free_running:
            self._save_last()
        finished = False
        while not finished:
            self._course.rejoin_if_left_out()
            if worker.entering and self._course.has_epochs_left():
                raise LeftOutError(
                    f"Worker {self._roster.rank} ended its loop while it was left out, and the "
                    "others train on. Decide to stop early only while job.is_live."
                )
            worker.entering = False
            finished = self._meetings.finish()
        if worker.strategy._free_running:
            self._save_last()
        if worker.replica.has_diverged():
            raise LooseknitError(
                "Training diverged: weights or buffers exploded, or are not finite. There is no "
                "model. Lower the learning rate or clip the gradient, and check the data."
            )
        if self._logbook:  # now, while every worker's last counts are there to read
            self._logbook.write()
        if self._run and self._saver:
            self._saver.flush()
            try:
                self._run.finish(trained=self._meetings.steps > 0)
            except NotAMemberError as error:
                raise LeftOutError(str(error)) from None
        membership = self._roster.membership
        ranks = [membership.ranks[worker] for worker in self._roster.members]
        # Without a run folder, it is the leader's script that keeps the model.
        report(finished=ranks, needed=[] if self._run else ranks[:1], crashed=membership.crashes())

    def _save_last(self) -> None:
        if self._saver and not self._worker.apart:
            self._course.skip_epochs_left()
            self._saver.at_finish()

    def _salvage(self, error: Exception) -> BaseException:
        """Save if that helps, and return what to raise."""
        worker, saver, lock_step = self._worker, self._saver, self._worker.strategy._lock_step
        lost = self._cluster.explain(error) if lock_step else error
        stop = saver.signals.received if saver else 0  # it may have ended a loader process too
        input_lost = isinstance(error, InputLostError)
        if not isinstance(lost, WorkerLostError) and not stop and not input_lost:
            return error
        worth_it = not lock_step or self._roster.failure or stop or input_lost
        if saver and worth_it and self._training and not worker.apart and not is_orphan():
            saver.rescue()
        if stop:
            self._announce(stopped := Stopped(stop))
            return stopped
        if not isinstance(lost, WorkerLostError):
            return InputLostError(f"{error} {self._run.session.advice}") if self._run else error
        if not isinstance(lost, LeftOutError):
            advice = "To be able to resume, give `distribute` a `run` folder."
            kind = LeftOutError if self._roster.failure else WorkerLostError
            lost = kind(f"{lost} {self._run.session.advice if self._run else advice}")
        report_error(lost)
        return lost

    def _announce(self, stop: Stopped) -> None:
        assert self._run is not None
        self._cluster.farewell = self._cluster.farewell or f"left on {stop.signal.name}"
        if not report(stopped=stop.signal, advice=self._run.session.advice):
            log.warning("Stopped by %s. %s", stop.signal.name, self._run.session.advice)
            self._cluster.on_last_out = lambda: slurm.requeue_after(stop.signal)
