"""What a training loop sees of the other workers."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim.swa_utils import update_bn

from looseknit.cluster.cluster import Cluster
from looseknit.errors import UsageError
from looseknit.job.agreement import saved_buffers
from looseknit.job.consensus import Consensus
from looseknit.job.loader import Loader
from looseknit.job.meetings import Meetings, Purpose
from looseknit.job.metrics import combine, to_plain
from looseknit.job.position import Position
from looseknit.strategies.base import Mixer, require_at_least


class Job:
    """One worker's view of a running job. `distribute` makes it."""

    def __init__(
        self, model: nn.Module, cluster: Cluster, mixer: Mixer, consensus: Consensus
    ) -> None:
        self.model = model
        """The module to call: the one given to `distribute`, except under `allreduce`."""
        self.rank = cluster.rank
        self.world_size = cluster.size
        self._roster, self._mixer, self._consensus = cluster.roster, mixer, consensus
        self._meetings = Meetings(cluster, mixer, consensus)
        self._position = Position()
        self._progress = 0.0
        self._over = False

    @property
    def is_leader(self) -> bool:
        """True on the live worker of lowest rank."""
        # Once it is over, those who have left still count: only one may write the model.
        return self.rank == (self._roster.members[0] if self._over else self._roster.leader)

    @property
    def step(self) -> int:
        """The optimizer steps that this worker has taken."""
        return self._meetings.steps

    @property
    def progress(self) -> float:
        """From 0 to 1: the part of `epochs` that is done, over all workers."""
        own = self._publish_progress()
        # Workers that step or average together are at one place, and must get the same number.
        if not self._mixer.free_running or own in (0, 1):
            self._progress = own
        else:
            self._progress = min(max(own - self._roster.lead(), self._progress), 1)
        return self._progress

    def epochs(self, count: int) -> Iterator[int]:
        """Like `range(count)`, but it also drives `progress`, shuffling and schedules by epoch."""
        require_at_least(0, epochs=count)
        for epoch in range(count):
            self._position.begin_epoch(epoch, count)
            self._meetings.request(self._mixer.begin_epoch(epoch))
            yield epoch
        self._position.end_epochs()

    def loader(
        self,
        dataset: Any,
        batch_size: int = 1,
        *,
        shuffle: bool | None = None,
        seed: int = 0,
        **options: Any,
    ) -> Loader:
        """This worker's share of a dataset that every worker has, in batches.

        Each example goes to exactly one worker in an epoch, and with a batch size above 1 all get
        as many batches. Random numbers drawn while an example is read depend on `seed`, the epoch
        and its index alone.

        Args:
            dataset: map-style, or an `IterableDataset` that yields the same on every worker.
            batch_size: for one worker.
            shuffle: on by default; an `IterableDataset` keeps its own order.
            seed: the same on every worker.
            options: for torch's `DataLoader`, such as `num_workers`, `collate_fn` or `drop_last`.
        """
        require_at_least(1, batch_size=batch_size)
        share = (self.rank, self.world_size)
        loader = Loader(dataset, batch_size, share, self._position, shuffle, seed, **options)
        self._meetings.data = self._meetings.data or loader.fingerprint()
        return loader

    @contextmanager
    def averaged(self, batches: Iterable[Any] | None = None) -> Iterator[None]:
        """Within the block the model is the live workers' mean. Then each has its own back.

        Batch-norm statistics are averaged or, given `batches` of inputs or of (input, ...),
        recomputed from them.
        """
        self._require_running()
        if self._meetings.holding_mean:
            raise UsageError("job.averaged() blocks cannot be nested.")
        consensus = self._consensus
        own_buffers = consensus.swap_buffers(self._meetings.average())
        consensus.weights.swap()
        self._meetings.holding_mean = self._position.paused = True
        try:
            if batches is not None:
                equal_buffers = saved_buffers(consensus.model).items()
                own_buffers = {name: buffer.clone() for name, buffer in equal_buffers} | own_buffers
                count = _recompute_statistics(consensus.model, batches)
                consensus.swap_buffers(self._meetings.average_statistics(count))
            yield
        finally:
            self._meetings.holding_mean = self._position.paused = False
            consensus.weights.write(consensus.weights.scratch)
            consensus.swap_buffers(own_buffers)

    def mean(self, values: Any, weight: float = 1.0) -> Any:
        """The live workers' mean of a number, a tensor or a dictionary of them.

        With this worker's number of examples as `weight`, a mean of means is exact.
        """
        self._require_running()
        if not 0 <= weight < math.inf:
            raise UsageError(f"weight is {weight}. Give a number, 0 or more.")
        entries = self._meetings.gather((to_plain(values), float(weight)))
        return combine(entries, like=values, divide=True)

    def sum(self, values: Any) -> Any:
        """As `mean`, but the total."""
        self._require_running()
        return combine(self._meetings.gather((to_plain(values), 1.0)), like=values, divide=False)

    def _after_step(self) -> None:
        if self._meetings.holding_mean:
            raise UsageError("optimizer.step() was called inside job.averaged(). Move it out.")
        self._roster.check()
        self._meetings.steps += 1
        self._roster.own.steps = self.step
        self._publish_progress()
        self._meetings.request(self._mixer.step())

    def _finish(self) -> None:
        self._consensus.swap_buffers(self._meetings.average(Purpose.FINISH))
        self._consensus.weights.write(self._consensus.weights.scratch)
        self._over = True

    def _publish_progress(self) -> float:
        self._roster.own.progress = self._position.fraction
        return self._position.fraction

    def _require_running(self) -> None:
        if self._over:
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
