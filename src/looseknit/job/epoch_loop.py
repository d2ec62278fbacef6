"""A loop over `job.epochs`, and the passes that any loop makes through `job.loader`."""

import copy
import statistics
from collections.abc import Iterator
from typing import Any

import torch

from looseknit.cluster.control.status import Status
from looseknit.errors import UsageError
from looseknit.job.barriers import Barriers
from looseknit.job.data import sharding
from looseknit.job.data.batches import Batch
from looseknit.job.data.fingerprint import Fingerprint
from looseknit.job.data.loader import Loader, Pass
from looseknit.job.data.sharding import Share
from looseknit.job.recovery.checkpoint import Checkpointer
from looseknit.job.recovery.snapshot import schedules
from looseknit.job.states import Occurrence, Place, Standing
from looseknit.job.step_loop import NESTED
from looseknit.job.tracker import LoopTracker
from looseknit.job.worker import Worker


class EpochLoop:
    def __init__(
        self,
        worker: Worker,
        barriers: Barriers,
        tracker: LoopTracker,
        checkpointer: Checkpointer | None,
    ) -> None:
        self._worker, self._group = worker, worker.group
        self._barriers, self._tracker, self._checkpointer = barriers, tracker, checkpointer
        tracker.on_leaving_early.append(self._skip_what_is_left)
        self._counted = 0
        """Over every `job.epochs` so far."""
        self._epochs: range | None = None
        """Those of the `job.epochs` that the loop is in."""
        self._pass: Pass | None = None
        """This epoch's, once its training loader has begun."""
        self._progress = self._began_at = 0.0

    def progress(self) -> float:
        own = self._worker.position.fraction
        # Workers that step or average together are at one place, and must get the same number.
        is_apart = self._worker.policy.keeps_own_pace and self._group.siblings.size == 1
        if is_apart and (epochs := self._epochs) and not self._tracker.is_balanced and 0 < own < 1:
            mean = self._mean_epochs(epochs.start + own * len(epochs))
            own = min(max((mean - epochs.start) / len(epochs), self._progress), 1)
        self._progress = own
        return own

    def epochs(self, count: int) -> Iterator[int]:
        worker, epochs = self._worker, range(self._counted, self._counted + count)
        if self._tracker.place is Place.IN_STEPS:
            raise UsageError(NESTED)
        self._tracker.skip_what_is_left()
        self._counted, self._progress = epochs.stop, 0.0
        try:
            while self._begin_epoch(epochs):
                yield worker.position.epoch - epochs.start
                self._end_epoch(epochs)
        finally:
            self._epochs = self._pass = None
            self._tracker.note(Occurrence.LOOP_LEFT)
        if worker.position.epoch <= epochs.stop:
            worker.position.in_epochs, worker.position.fraction = False, 1.0

    def share(self) -> Share:
        if self._pass and not self._barriers.lone_call:
            return self._pass.share
        return self._share_to_score()

    def has_epochs_left(self) -> bool:
        return self._worker.position.epoch < self._counted

    @property
    def counts_epochs(self) -> bool:
        return self._counted > 0

    def excess(self) -> int:
        """Epochs that a checkpoint had trained, and that this script does not ask for."""
        return max(self._worker.position.epoch - self._counted, 0) if self._counted else 0

    def _skip_what_is_left(self) -> None:
        position = self._worker.position
        if self.has_epochs_left():
            position.epoch, position.done = self._counted, 0
        self._worker.after_batches = None

    def add_loader(self, loader: Loader) -> None:
        stepped = self._barriers.steps > 0
        if stepped and not self._counted:  # a loop by steps may move from one dataset to the next
            self._worker.setup.loaders[:] = [{}] * len(self._worker.setup.loaders)
        self._barriers.datasets.add(loader, at_start=not stepped and not self._counted)

    def lead(self, loader: Loader) -> Iterator[Any]:
        """An epoch's training loader is the first that feeds a step."""
        if not loader.is_stream:
            self._barriers.compare_data(self._tracker.call())
        trains = torch.is_grad_enabled() and not self._barriers.holding_mean
        if trains and self._epochs is not None and self._pass is None:
            yield from self._train_from(loader, self._epochs)
            return
        if trains and self._epochs is None:
            batches = self._read_on(loader)
        else:
            epoch = loader.passes if self._epochs is None else self._worker.position.epoch
            batches = loader.read(Pass(epoch, self._share_to_score()))
        for _, batch in batches:
            self._group.own.work += 1
            if not (trains and self._tracker.place is Place.IN_STEPS):  # its gap is near
                self._tracker.stop_if_asked()
            yield batch
            if self._epochs is not None and self._worker.apart:
                return

    def compare_stream(self, loader: Loader, beginning: Fingerprint) -> None:
        self._barriers.compare_data(self._tracker.call(), (loader.number, beginning))

    def _share_to_score(self) -> Share:
        siblings = self._group.siblings
        if self._barriers.lone_call:
            return self._in_step(Share(siblings.index, siblings.size))
        return self._in_step(sharding.share_at_last_barrier(self._group))

    def _in_step(self, share: Share) -> Share:
        """With its siblings, whose passes through the model wait for each other's."""
        trains = torch.is_grad_enabled() and not self._barriers.holding_mean
        if trains or self._worker.replica.is_sharded:
            return share._replace(stand_in=share.seat - self._group.siblings.index)
        return share

    def _read_on(self, loader: Loader) -> Iterator[Batch]:
        """A pass outside `job.epochs`. The first goes on from the last batch that was saved."""
        worker, free = self._worker, self._worker.policy.keeps_own_pace
        share = (sharding.share_now if free else sharding.share_at_last_barrier)(self._group)
        saved = [] if loader.passes else worker.position.reading.get(loader.number)
        loader.passes, last = saved or (loader.passes, -1)
        epoch, has_read = loader.passes, False
        try:
            for done, batch in loader.read(Pass(epoch, self._in_step(share), max(last, 0))):
                if done > last:
                    worker.position.reading[loader.number], has_read = [epoch, done], True
                    yield done, batch
        finally:
            worker.position.reading[loader.number] = [loader.passes, -1]
        if last >= 0 and not has_read:
            yield from self._read_on(loader)

    def _begin_epoch(self, epochs: range) -> bool:
        self._tracker.rejoin_if_left_out()
        worker, position = self._worker, self._worker.position
        if not position.done and position.epoch <= epochs.stop:
            worker.note(Occurrence.REACHED_POSITION)
        if position.epoch >= epochs.stop:
            return False
        self._epochs, position.in_epochs = epochs, True
        self._tracker.note(Occurrence.EPOCH_BEGAN)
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
        self._tracker.note(Occurrence.EPOCH_ENDED)

    def _train_from(self, loader: Loader, epochs: range) -> Iterator[Any]:
        worker, position = self._worker, self._worker.position
        began, plan = copy.copy(position), self._plan(loader)
        self._pass, self._tracker.is_balanced = plan, plan.tickets is not None
        self._tracker.note(Occurrence.BATCHES_BEGAN)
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
                self._tracker.note(Occurrence.BATCHES_ONLY_READ)
            elif self._pass is plan:
                self._tracker.note(Occurrence.BATCHES_ENDED)
                worker.after_batches = (
                    copy.deepcopy(schedules(worker)) if self._checkpointer else None
                )
        if self._pass is plan:
            self._move(epochs, 1.0)

    def _before_batch(self, epochs: range, done: int, examples: int) -> None:
        self._worker.position.done = done
        self._move(epochs, min(done / examples, 1) if examples else 0)
        self._group.own.work += 1
        self._tracker.note(Occurrence.BATCH_CAME)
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
        share = self._in_step(share)._replace(
            start=worker.resumed_at[1] * (worker.resumed_at[0] == epoch)
        )
        balances = loader.balance and worker.policy.keeps_own_pace
        return Pass(epoch, share, done, sharding.tickets(group, epoch, share) if balances else None)

    def _move(self, epochs: range, part: float) -> None:
        position = self._worker.position
        position.fraction = (position.epoch - epochs.start + part) / len(epochs)
        self._group.own.progress = round(position.epoch + part, 6)
        self._began_at = self._began_at or self._group.own.progress

    def _mean_epochs(self, own: float) -> float:
        """How many the members have done on average, given how many this one has."""
        others = [status.progress for status in self._group.others() if status.progress]
        then = self._group.statuses.get(self._group.id, Status()).progress or self._began_at
        # Their news is as old as this worker's own status, so they have gone about as far since.
        mean = statistics.fmean([own, *(epochs + own - then for epochs in others)])
        return min(mean, max([own, *others]))  # a worker that took another's place made a jump
