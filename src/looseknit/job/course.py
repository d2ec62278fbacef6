"""Follows a worker's loop through epochs, batches and steps, and acts in the gaps between them.

A gap is where nothing is half done: an epoch's start; before a training batch, if the last one
ended in an optimizer step; and, in a loop that does not train from `job.loader`, after each step.
Workers save, stop and hand over their state there.
"""

import copy
import statistics
from collections.abc import Iterator
from typing import Any

import torch

from looseknit.job import handover
from looseknit.job.dealer import Deal, Dealer
from looseknit.job.loader import Loader, Pass
from looseknit.job.meetings import Meetings
from looseknit.job.random_states import set_random_states
from looseknit.job.saving import Saver
from looseknit.job.snapshot import schedules
from looseknit.job.worker import Worker


class Course:
    def __init__(self, worker: Worker, meetings: Meetings, saver: Saver | None) -> None:
        self._worker, self._roster = worker, worker.roster
        self._meetings, self._saver = meetings, saver
        self._dealer = Dealer(worker.cluster, worker.strategy._lock_step)
        self._counted = 0
        self._epochs: range | None = None
        """Those of the `job.epochs` that the loop is in."""
        self._pass: Pass | None = None
        """This epoch's, once its training loader has begun."""
        self._steps_since: int | None = None
        """Since that loader ended, if it has."""
        self._stepped = self._balanced = False
        self._progress = 0.0

    def progress(self) -> float:
        own = self._worker.position.fraction
        # Workers that step or average together are at one place, and must get the same number.
        if self._worker.strategy._free_running and not self._balanced and 0 < own < 1:
            own = min(max(own - self._head_start(), self._progress), 1)
        self._progress = own
        return own

    def epochs(self, count: int) -> Iterator[int]:
        worker, epochs = self._worker, range(self._counted, self._counted + count)
        self.skip_epochs_left()
        self._counted = epochs.stop
        try:
            while self._begin_epoch(epochs):
                yield worker.position.epoch - epochs.start
                self._end_epoch(epochs)
        finally:
            self._epochs = self._pass = self._steps_since = None
        if worker.position.epoch <= epochs.stop:
            worker.position.in_epochs, worker.position.fraction = False, 1.0

    def deal(self) -> Deal:
        return self._pass.deal if self._pass else self._dealer.at_last_meeting()

    def has_epochs_left(self) -> bool:
        return self._worker.position.epoch < self._counted

    @property
    def counts_epochs(self) -> bool:
        return self._counted > 0

    def epochs_beyond_the_loop(self) -> int:
        """That a checkpoint had trained, and that this script does not ask for."""
        return max(self._worker.position.epoch - self._counted, 0) if self._counted else 0

    def skip_epochs_left(self) -> None:
        """Of a loop that was left early."""
        if self.has_epochs_left():
            self._worker.position.epoch, self._worker.position.done = self._counted, 0
        self._worker.after_batches = None

    def add_loader(self, loader: Loader) -> None:
        stepped = self._meetings.steps > 0
        if stepped and not self._counted:  # a loop by steps may move from one dataset to the next
            self._worker.setup.loaders[:] = [{}] * len(self._worker.setup.loaders)
        self._meetings.datasets.add(loader, at_start=not stepped and not self._counted)

    def lead(self, loader: Loader) -> Iterator[Any]:
        """An epoch's training loader is the first that feeds a step."""
        self._meetings.compare_data()
        trains = torch.is_grad_enabled() and not self._meetings.holding_mean
        if trains and self._epochs is not None and self._pass is None:
            yield from self._train_from(loader, self._epochs)
            return
        epoch = loader.passes if self._epochs is None else self._worker.position.epoch
        may_never_meet = trains and self._epochs is None and self._worker.strategy._free_running
        deal = self._dealer.now() if may_never_meet else self._dealer.at_last_meeting()
        for _, batch in loader.read(Pass(epoch, deal)):
            self._roster.own.work += 1
            self.stop_if_asked()
            yield batch
            if self._epochs is not None and self._worker.apart:
                return

    def after_step(self) -> None:
        worker = self._worker
        worker.position.steps += 1
        self._roster.own.steps, self._stepped = worker.position.steps, True
        self._roster.own.work += 1
        self._meetings.steps += 1
        worker.note_step()
        self._mix()
        if self._epochs is None:
            worker.position.in_epochs &= worker.entering
            worker.after_batches = None
            self.rejoin_if_left_out()
        if self._steps_since is not None:
            self._steps_since += 1
        # One step after the batches is the last of an accumulation, and a gap is about to come.
        if self._epochs is None or self._pass is None or (self._steps_since or 0) > 1:
            # A newcomer would have to repeat the whole epoch while the others waited.
            self._gap(worker.position.steps, admit=self._epochs is None)

    def rejoin_if_left_out(self) -> None:
        if not self._roster.is_member and not self._worker.strategy._lock_step:
            handover.join(self._worker, self.stop_if_asked)

    def stop_if_asked(self) -> None:
        if self._saver:
            self._saver.stop_if_asked()

    def enter(self) -> None:
        """The loop has come to the point that was restored."""
        worker = self._worker
        if worker.random_states:
            set_random_states(worker.random_states, worker.replica.weights.device)
        worker.entering, worker.late = False, False
        worker.random_states = None

    def _mix(self) -> None:
        worker = self._worker
        self._roster.check_coordinator()
        if worker.apart:
            return
        with worker.unless_left_out():
            worker.verify()
            if worker.strategy._free_running or worker.strategy._lock_step:
                worker.verify_weights(wait=False)  # the others mix only where they meet
            self._meetings.request(worker.mixer.step())

    def _begin_epoch(self, epochs: range) -> bool:
        self.rejoin_if_left_out()
        worker, position = self._worker, self._worker.position
        if worker.entering and not position.done and position.epoch <= epochs.stop:
            self.enter()
        if position.epoch >= epochs.stop:
            return False
        self._epochs, position.in_epochs = epochs, True
        if not position.done:
            self._move(epochs, 0.0)
        self._meetings.request(worker.mixer.begin_epoch(position.epoch - epochs.start))
        return True

    def _end_epoch(self, epochs: range) -> None:
        worker, position = self._worker, self._worker.position
        position.epoch, position.done = position.epoch + 1, 0
        self._pass = self._steps_since = worker.after_batches = None
        self._move(epochs, 0.0)
        if worker.entering:
            self.enter()
        if self._saver and not worker.apart:
            self._saver.at_epochs_end(last=position.epoch == epochs.stop)
        self._gap()

    def _train_from(self, loader: Loader, epochs: range) -> Iterator[Any]:
        worker, position = self._worker, self._worker.position
        began, plan = copy.copy(position), self._plan(loader)
        self._pass, self._balanced, self._stepped = plan, plan.tickets is not None, False
        position.step_size = plan.deal.seats * loader.batch_size
        try:
            with worker.unless_left_out():
                for count, (done, batch) in enumerate(loader.read(plan)):
                    if self._pass is plan:  # and not an iterator that was kept from an epoch before
                        self._before_batch(epochs, done, loader.examples)
                    if count and worker.apart:  # it has had a batch: loops divide by their count
                        return
                    yield batch
        finally:
            if self._pass is plan and position.steps == began.steps:  # it only looked at the data
                self._pass, worker.position = None, began
            elif self._pass is plan:
                self._steps_since = 0
                worker.after_batches = copy.deepcopy(schedules(worker)) if self._saver else None
        if self._pass is plan:
            self._move(epochs, 1.0)

    def _before_batch(self, epochs: range, done: int, examples: int) -> None:
        self._worker.position.done = done
        self._move(epochs, min(done / examples, 1) if examples else 0)
        self._roster.own.work += 1
        if self._worker.entering:
            self.enter()
        elif self._stepped:
            self._gap()

    def _plan(self, loader: Loader) -> Pass:
        worker, position = self._worker, self._worker.position
        deal, done = self._dealer.at_last_meeting(), position.done
        if done and position.step_size != deal.seats * loader.batch_size and loader.examples:
            done = max(min(done, loader.examples - deal.seats * loader.batch_size), 0)
        with worker.unless_left_out():
            self._roster.check()
            # A newcomer to an epoch leaves it to the others to say where it began.
            deal = self._dealer.of_epoch(position.epoch, start=0 if worker.late else done)
            if loader.balance and worker.strategy._free_running:
                return Pass(position.epoch, deal, done, self._dealer.tickets(position.epoch))
        return Pass(position.epoch, deal, done)

    def _gap(self, steps: int = 0, admit: bool = True) -> None:
        worker, self._stepped = self._worker, False
        if worker.apart or worker.entering:
            return
        with worker.unless_left_out():
            worker.verify()
            if self._saver:
                self._saver.between_steps([worker.position.epoch, worker.position.done, steps])
            if admit:
                handover.admit_candidates(worker)

    def _move(self, epochs: range, part: float) -> None:
        position = self._worker.position
        position.fraction = (position.epoch - epochs.start + part) / len(epochs)
        self._roster.own.progress = round(position.fraction, 6)

    def _head_start(self) -> float:
        """How far this worker was ahead of the members' mean, at the last look."""
        own = self._roster.lookout.statuses.get(self._roster.id)
        if own is None:
            return 0.0
        others = (status.progress for status in self._roster.others() if status.work)
        return own.progress - statistics.fmean([own.progress, *others])
