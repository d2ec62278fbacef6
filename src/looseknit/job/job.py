"""What a training loop sees of the other workers."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from looseknit.errors import UsageError
from looseknit.job.barriers import Barriers
from looseknit.job.data.loader import Loader
from looseknit.job.epoch_loop import EpochLoop
from looseknit.job.metrics import combine, to_plain
from looseknit.job.run import Run
from looseknit.job.states import Occurrence, Standing
from looseknit.job.step_loop import StepLoop
from looseknit.job.tracker import LoopTracker
from looseknit.job.worker import Worker
from looseknit.strategies.base import require_at_least


class Job:
    """One worker's view of a running job, which is all the processes that train one model.

    `distribute` makes it. `averaged`, `mean` and `sum` wait for the other workers, so call them
    on all, once an epoch or so.
    """

    def __init__(
        self,
        model: nn.Module,
        worker: Worker,
        barriers: Barriers,
        tracker: LoopTracker,
        epochs: EpochLoop,
        steps: StepLoop,
        run: Run | None,
    ) -> None:
        self.model = model
        """The module to call: the one given to `distribute`, unless that needed DDP round it."""
        self.rank = worker.group.rank
        """This worker's number in the job, from 0."""
        self._worker, self._group = worker, worker.group
        self._barriers, self._tracker, self._run = barriers, tracker, run
        self._epochs, self._steps = epochs, steps
        self._shows_loss = False

    @property
    def world_size(self) -> int:
        """One more than the highest rank so far. It does not fall when a worker is lost."""
        return self._group.membership.world_size

    @property
    def is_leader(self) -> bool:
        """True on one worker, the live one that has served longest. Use it to log and to save."""
        if self._is_over:  # those who have left still count: only one may write the model
            return self._group.members[0] == self._group.id
        self._group.refresh()
        self._tracker.has_found_it_leads = self._group.is_leader
        return self._group.is_leader

    @property
    def replica_leads(self) -> bool:
        """True on all the workers of the leader's replica. Every worker of a replica must ask.

        A replica is the workers that `--replica-size` makes hold one copy of the model together.
        """
        leads = self._group.siblings.first("job.replica_leads", self.is_leader)
        self._tracker.has_found_it_leads = leads
        return leads

    @property
    def is_live(self) -> bool:
        """False on a worker that the others have gone on without, as when it was silent too long.

        Until it is back, `mean`, `sum` and `averaged` cover this worker alone.
        """
        self._group.refresh()
        return not self._worker.apart

    @property
    def step(self) -> int:
        """This worker's optimizer steps. The count goes on after a resume or a join."""
        self._worker.reads_steps = True
        self._worker.note(Occurrence.COUNTED_STEPS)
        return self._worker.position.steps

    @property
    def progress(self) -> float:
        """From 0 to 1: the part of `epochs` or `steps` that is done, over all workers."""
        return self._epochs.progress()

    def epochs(self, count: int) -> Iterator[int]:
        """Like `range(count)`, but from where the job is after a resume or a join.

        It also drives `progress`, shuffling, checkpoints and schedules by epoch.
        """
        require_at_least(0, epochs=count)
        return self._epochs.epochs(count)

    def steps(self, count: int, *, every: int = 10, reseed: bool = True) -> Iterator[int]:
        """Like `range(count)`, but from where the job is, and counted over all workers.

        Together they take `count` steps for each that began the job. Where they keep their own
        pace, the slow skip numbers and the fast repeat them, so that all follow one schedule.

        Args:
            count: the steps of each worker, if all are equally fast.
            every: the multiples of this, the number just before each and the last number come
                exactly once on every worker. So `step % 200 == 0` is safe, and `step % 64 == 0`
                needs `every=64`.
            reseed: give each worker random numbers of its own, which follow from the script's
                seeds and its rank. Otherwise workers that were seeded alike draw the same batches.
        """
        require_at_least(0, steps=count)
        require_at_least(1, every=every)
        return self._steps.steps(count, every, reseed)

    def advance(self, scheduler: Any, steps: int) -> None:
        """In place of `scheduler.step()`, for a schedule that was made for that many steps.

        It stretches the schedule over the job's `progress`, however many steps this worker takes.
        """
        require_at_least(1, steps=steps)
        scheduler = getattr(scheduler, "scheduler", scheduler)  # Accelerate wraps it
        if not scheduler.last_epoch:  # after a resume without it, the rates are from later on
            groups = scheduler.optimizer.param_groups
            for group, rate in zip(groups, scheduler.get_last_lr(), strict=False):
                group["lr"] = rate
        while scheduler.last_epoch < min(round(self.progress * steps) + 1, steps):
            scheduler.step()

    def loader(
        self,
        dataset: Any,
        batch_size: int = 1,
        *,
        shuffle: bool | None = None,
        seed: int = 0,
        balance: bool = False,
        **options: Any,
    ) -> Loader:
        """This worker's share of a dataset that every worker has, in batches.

        Each example goes to exactly one worker in an epoch, and with a batch size above 1 all get
        as many batches. Random numbers drawn while an example is read depend on `seed`, the epoch
        and its index alone.

        Args:
            dataset: one with a length and indices, or an `IterableDataset` that yields the same
                on every worker.
            batch_size: the examples in a batch of one worker.
            shuffle: whether each epoch has a new order, as it does by default. An
                `IterableDataset` keeps its own order.
            seed: for the order. It must be the same on every worker.
            balance: where the strategy lets workers keep their own pace, give the faster ones more
                batches. Then schedules must follow `progress`, not a count of steps.
            options: for torch's `DataLoader`, such as `num_workers`, `collate_fn` or `drop_last`.
        """
        require_at_least(1, batch_size=batch_size)
        options |= {"shuffle": shuffle, "seed": seed, "balance": balance}
        loader = Loader(dataset, batch_size, self._epochs, **options)
        self._epochs.add_loader(loader)
        return loader

    @contextmanager
    def averaged(self, batches: Iterable[Any] | None = None) -> Iterator[None]:
        """Within the block the model is the live workers' mean. Afterwards each has its own.

        Batch-norm statistics are averaged or, given `batches` of inputs or of (input, ...),
        recomputed from them. The leader may call it alone, and the others then train on.
        """
        self._require_running()
        if self._barriers.holding_mean:
            raise UsageError("job.averaged() blocks cannot be nested.")
        replica = self._worker.replica
        with self._barriers.averaged(self._tracker.call(may_guess=True)), ExitStack() as stack:
            if batches is not None:
                own = {name: b.detach().clone() for name, b in replica.buffers.current().items()}
                stack.enter_context(replica.buffers.lending(own))
                count = _recompute_statistics(replica.model, batches)
                replica.buffers.swap(self._barriers.average_statistics(count, self._tracker.call()))
            yield

    def mean(self, values: Any, weight: float = 1.0) -> Any:
        """The live workers' mean of a number, a tensor or a dictionary of them.

        With this worker's number of examples as `weight`, a mean of means is exact.
        """
        self._require_running()
        if not 0 <= weight < math.inf:
            raise UsageError(f"weight is {weight}. Give a number, 0 or more.")
        entries = self._barriers.gather((to_plain(values), float(weight)), self._tracker.call())
        return combine(entries, like=values, divide=True)

    def sum(self, values: Any) -> Any:
        """The live workers' total of a number, a tensor or a dictionary of them."""
        self._require_running()
        entries = self._barriers.gather((to_plain(values), 1.0), self._tracker.call())
        return combine(entries, like=values, divide=False)

    def show_loss(self, loss: Tensor | float) -> None:
        """Have `looseknit status` show this worker's recent loss. It does not wait for a GPU."""
        if not isinstance(loss, int | float) and not (torch.is_tensor(loss) and loss.numel() == 1):
            raise UsageError("job.show_loss takes one number, or a tensor with one.")
        self._shows_loss = True
        self._group.meter.add_loss(loss.detach().float() if isinstance(loss, Tensor) else loss)

    def record(self, figures: Mapping[str, Any]) -> None:
        """Add numbers by name to the run's metrics, for `looseknit report`. It waits for nobody.

        Call it on every worker. The leader's are kept, with any epoch, the step and the time.
        It needs the `run` of `distribute`.
        """
        self._require_running()
        if not self._run:
            raise UsageError("job.record needs a folder to write in. Give `distribute` a `run`.")
        try:
            numbers = {str(k): v if type(v) is int else float(v) for k, v in figures.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise UsageError('job.record takes numbers by name, as in {"loss": 0.3}.') from None
        if "loss" in numbers and not self._shows_loss:
            self._group.meter.add_loss(numbers["loss"])
        position = self._worker.position
        place = {"epoch": position.epoch + position.in_epochs, "step": self.step}
        if self._steps.has_begun and not place["epoch"]:
            del place["epoch"]
        if self._run.is_keeper():
            self._run.folder.record(place | numbers | {"time": round(time.time(), 3)})

    @property
    def _is_over(self) -> bool:
        return self._worker.standing is Standing.FINISHED

    def _require_running(self) -> None:
        if self._is_over:
            raise UsageError("The job is over. Call this inside the `distribute` block.")


def _recompute_statistics(model: nn.Module, batches: Iterable[Any]) -> int:
    """Returns how many batches it saw."""
    count = 0

    def counted() -> Iterator[Any]:
        nonlocal count
        for batch in batches:
            count += 1
            yield batch

    modes = {module: module.training for module in model.modules()}
    update_bn(counted(), model, next(model.parameters()).device)
    for module, training in modes.items():
        module.training = training
    return count
