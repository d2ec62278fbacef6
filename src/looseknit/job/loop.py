"""Follows a worker's loop through epochs, batches and steps, and acts in the gaps between them.

`states.py` says where the gaps are.
"""

import copy
import statistics
from collections.abc import Iterator
from typing import Any

import torch

from looseknit.job.barriers import Barriers
from looseknit.job.data import sharding
from looseknit.job.data.fingerprint import Fingerprint
from looseknit.job.data.loader import Loader, Pass
from looseknit.job.data.sharding import Share
from looseknit.job.recovery import transfer
from looseknit.job.recovery.checkpoint import Checkpointer
from looseknit.job.recovery.snapshot import schedules
from looseknit.job.states import Action, Occurrence, Place, Standing, next_place
from looseknit.job.worker import Worker


class LoopTracker:
    def __init__(
        self, worker: Worker, barriers: Barriers, checkpointer: Checkpointer | None
    ) -> None:
        self._worker, self._group = worker, worker.group
        self._barriers, self._checkpointer = barriers, checkpointer
        self._place = Place.OUTSIDE_EPOCHS
        self._counted = 0
        self._epochs: range | None = None
        """Those of the `job.epochs` that the loop is in."""
        self._pass: Pass | None = None
        """This epoch's, once its training loader has begun."""
        self._balanced = False
        self._progress = 0.0

    def progress(self) -> float:
        own = self._worker.position.fraction
        # Workers that step or average together are at one place, and must get the same number.
        if self._worker.policy.keeps_own_pace and not self._balanced and 0 < own < 1:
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
            self._epochs = self._pass = None
            self._note(Occurrence.EPOCHS_LEFT)
        if worker.position.epoch <= epochs.stop:
            worker.position.in_epochs, worker.position.fraction = False, 1.0

    def share(self) -> Share:
        return self._pass.share if self._pass else sharding.share_at_last_barrier(self._group)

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
        stepped = self._barriers.steps > 0
        if stepped and not self._counted:  # a loop by steps may move from one dataset to the next
            self._worker.setup.loaders[:] = [{}] * len(self._worker.setup.loaders)
        self._barriers.datasets.add(loader, at_start=not stepped and not self._counted)

    def lead(self, loader: Loader) -> Iterator[Any]:
        """An epoch's training loader is the first that feeds a step."""
        if not loader.is_stream:
            self._barriers.compare_data()
        trains = torch.is_grad_enabled() and not self._barriers.holding_mean
        if trains and self._epochs is not None and self._pass is None:
            yield from self._train_from(loader, self._epochs)
            return
        epoch = loader.passes if self._epochs is None else self._worker.position.epoch
        may_see_no_barrier = trains and self._epochs is None and self._worker.policy.keeps_own_pace
        find_share = sharding.share_now if may_see_no_barrier else sharding.share_at_last_barrier
        for _, batch in loader.read(Pass(epoch, find_share(self._group))):
            self._group.own.work += 1
            self.stop_if_asked()
            yield batch
            if self._epochs is not None and self._worker.apart:
                return

    def compare_stream(self, loader: Loader, beginning: Fingerprint) -> None:
        self._barriers.compare_data((loader.number, beginning))

    def after_step(self) -> None:
        worker = self._worker
        worker.position.steps += 1
        self._group.own.steps = worker.position.steps
        self._group.own.work += 1
        self._barriers.steps += 1
        worker.note_step()
        worker.note(Occurrence.COUNTED_STEPS)
        self._mix()
        if self._epochs is None:
            worker.position.in_epochs &= worker.is_behind_its_state
            worker.after_batches = None
        self._note(Occurrence.STEP_TAKEN)

    def rejoin_if_left_out(self) -> None:
        worker = self._worker
        self._group.refresh()
        if worker.policy.spares_members and Action.FETCH_STATE in worker.note(
            Occurrence.MAY_REJOIN
        ):
            transfer.join(worker, self.stop_if_asked)

    def stop_if_asked(self) -> None:
        if self._checkpointer:
            self._checkpointer.stop_if_asked()

    def _note(self, event: Occurrence) -> None:
        worker = self._worker
        self._place, actions = next_place(self._place, event)
        if Action.REJOIN_IF_LEFT_OUT in actions:
            self.rejoin_if_left_out()
        if Action.SAVE_IF_ASKED not in actions or worker.apart or worker.is_behind_its_state:
            return
        with worker.unless_left_out():
            worker.verify()
            if self._checkpointer:
                position = worker.position
                steps = position.steps if event is Occurrence.STEP_TAKEN else 0
                self._checkpointer.between_steps([position.epoch, position.done, steps])
            if Action.ADMIT_CANDIDATES in actions:
                transfer.admit_candidates(worker)

    def _mix(self) -> None:
        worker = self._worker
        if worker.apart and worker.policy.spares_members:
            return
        with worker.unless_left_out():
            worker.verify()
            if worker.policy.mixes_every_step:
                worker.verify_weights(wait=False)  # the others mix only at barriers
            with worker.replica.copies.following():
                request = worker.mixer.step()
            self._barriers.request(request)

    def _begin_epoch(self, epochs: range) -> bool:
        self.rejoin_if_left_out()
        worker, position = self._worker, self._worker.position
        if not position.done and position.epoch <= epochs.stop:
            worker.note(Occurrence.REACHED_POSITION)
        if position.epoch >= epochs.stop:
            return False
        self._epochs, position.in_epochs = epochs, True
        self._note(Occurrence.EPOCH_BEGAN)
        if not position.done:
            self._move(epochs, 0.0)
        self._barriers.request(worker.mixer.begin_epoch(position.epoch - epochs.start))
        return True

    def _end_epoch(self, epochs: range) -> None:
        worker, position = self._worker, self._worker.position
        position.epoch, position.done = position.epoch + 1, 0
        self._pass = worker.after_batches = None
        self._move(epochs, 0.0)
        worker.note(Occurrence.REACHED_POSITION)
        if self._checkpointer and not worker.apart:
            self._checkpointer.at_epochs_end(last=position.epoch == epochs.stop)
        self._note(Occurrence.EPOCH_ENDED)

    def _train_from(self, loader: Loader, epochs: range) -> Iterator[Any]:
        worker, position = self._worker, self._worker.position
        began, plan = copy.copy(position), self._plan(loader)
        self._pass, self._balanced = plan, plan.tickets is not None
        self._note(Occurrence.BATCHES_BEGAN)
        position.step_size = plan.share.seats * loader.batch_size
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
                self._note(Occurrence.BATCHES_ONLY_READ)
            elif self._pass is plan:
                self._note(Occurrence.BATCHES_ENDED)
                worker.after_batches = (
                    copy.deepcopy(schedules(worker)) if self._checkpointer else None
                )
        if self._pass is plan:
            self._move(epochs, 1.0)

    def _before_batch(self, epochs: range, done: int, examples: int) -> None:
        self._worker.position.done = done
        self._move(epochs, min(done / examples, 1) if examples else 0)
        self._group.own.work += 1
        self._note(Occurrence.BATCH_CAME)
        self._worker.note(Occurrence.REACHED_POSITION)

    def _plan(self, loader: Loader) -> Pass:
        worker, group, epoch = self._worker, self._group, self._worker.position.epoch
        group.refresh()
        share, done = sharding.share_at_last_barrier(group), worker.position.done
        step_size = share.seats * loader.batch_size
        if done and worker.position.step_size != step_size and loader.examples:
            done = max(min(done, loader.examples - step_size), 0)
        if worker.standing is Standing.RESUMING:
            worker.resumed_at = epoch, done
        if not group.is_member:
            return Pass(epoch, share, done)
        if worker.policy.spares_members:
            share = sharding.share_of_epoch(group, epoch)
        share = share._replace(start=worker.resumed_at[1] * (worker.resumed_at[0] == epoch))
        balances = loader.balance and worker.policy.keeps_own_pace
        return Pass(epoch, share, done, sharding.tickets(group, epoch, share) if balances else None)

    def _move(self, epochs: range, part: float) -> None:
        position = self._worker.position
        position.fraction = (position.epoch - epochs.start + part) / len(epochs)
        self._group.own.progress = round(position.fraction, 6)

    def _head_start(self) -> float:
        """How far this worker was ahead of the members' mean, at the last look."""
        own = self._group.statuses.get(self._group.id)
        if own is None:
            return 0.0
        others = (status.progress for status in self._group.others() if status.work)
        return own.progress - statistics.fmean([own.progress, *others])
