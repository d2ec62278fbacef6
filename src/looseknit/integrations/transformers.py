"""`GossipTrainer`, in place of Transformers' `Trainer`."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch.utils.data import IterableDataset, Sampler

from looseknit.cluster.limits import PATIENCE_SECONDS, SILENCE_SECONDS
from looseknit.cluster.placement import find_placement
from looseknit.errors import UsageError, require_extra
from looseknit.integrations.joining import JobOptions
from looseknit.job import Job
from looseknit.job.data.batches import hash_of
from looseknit.strategies.base import Strategy

require_extra("transformers", "transformers", "accelerate")

from accelerate import DistributedType  # noqa: E402
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainingArguments  # noqa: E402

__all__ = ["GossipTrainer"]


class GossipTrainer(Trainer):  # type: ignore[misc]
    """Workers gossip after each optimizer step. The model is never wrapped in DDP.

    Each trains on its share of the data. Evaluation and checkpoints see the workers' mean model,
    and after `train` each holds it. The added arguments are those of `looseknit.distribute`.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *more: Any,
        strategy: str | Strategy = "gossip",
        min_workers: int | None = None,
        timeout: float = SILENCE_SECONDS,
        patience: float = PATIENCE_SECONDS,
        **options: Any,
    ) -> None:
        self._gossip = _Gossip(JobOptions(strategy, min_workers, timeout, patience))
        args, placement = args or TrainingArguments("tmp_trainer"), find_placement()
        self._rank, self._size = (placement.rank, placement.size) if placement else (0, 1)
        sampling = getattr(args, "train_sampling_strategy", None)  # 5.0 has none
        if args.deepspeed or args.fsdp or sampling == "batch_rebalance":
            raise UsageError(
                "GossipTrainer works with none of deepspeed, fsdp and batch_rebalance."
            )
        # Accelerate keeps the device that it chose, and is told that there is nobody else.
        args.distributed_state.distributed_type = DistributedType.NO
        args.distributed_state.num_processes, args.distributed_state.process_index = 1, self._rank
        args.accelerator_config.dispatch_batches = False
        super().__init__(model, args, *more, **options)
        self.add_callback(self._gossip)

    def train(self, *arguments: Any, **options: Any) -> Any:
        with self._gossip.stack:
            return super().train(*arguments, **options)

    def evaluate(self, *arguments: Any, **options: Any) -> Any:
        """Each worker scores all of the data, so that metrics are exact with nothing exchanged."""
        with self._averaged():
            return super().evaluate(*arguments, **options)

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        return _BatchShare(loader, self._rank, self._size) if self._streams() else loader

    def _streams(self) -> bool:
        return isinstance(self.train_dataset, IterableDataset) and self._size > 1

    def _get_train_sampler(self, *arguments: Any) -> Any:
        whole = super()._get_train_sampler(*arguments)
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return whole and _Share(whole, self._rank, self._size, seed)

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        with self._averaged():
            self._gossip.on_step_end(self.args, self.state, self.control)  # the leader may be new
            super()._save_checkpoint(*arguments, **options)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        # Left to itself, a model is saved only by the process group's rank 0, which may be dead.
        models = [part for part in self.model.modules() if isinstance(part, PreTrainedModel)]
        for model in models:
            model.should_save_on_this_rank = bool
        try:
            super().save_model(output_dir, _internal_call)
        finally:
            for model in models:
                del model.should_save_on_this_rank
        if self._gossip.job and _internal_call:
            self._gossip.job.sum(0)  # each worker then looks for the best checkpoint's folder

    def _load_best_model(self) -> None:
        self._gossip.stack.close()  # or messages on their way would be mixed into it
        super()._load_best_model()

    def _save_rng_state(self, output_dir: str) -> None:
        if self.args.should_save:
            super()._save_rng_state(output_dir)

    def _averaged(self) -> AbstractContextManager[None]:
        job = self._gossip.job
        return job.averaged() if job and not job._barriers.holding_mean else nullcontext()


class _Gossip(TrainerCallback):  # type: ignore[misc]
    def __init__(self, terms: JobOptions) -> None:
        self._terms, self.stack = terms, ExitStack()
        self.job: Job | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self.stack.callback(setattr, self, "job", None)
        self.stack.callback(self.on_step_end, args, state, control)
        self.job = self.stack.enter_context(
            self._terms.job(parts["model"], parts["optimizer"], state.global_step)
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """The leader prints and saves. Loggers and the bar stay where they were set up."""
        if job := self.job:
            state.is_local_process_zero = job.is_leader
            args.distributed_state.process_index = 0 if job.is_leader else max(job.rank, 1)


class _Share(Sampler[int]):
    """Every worker draws the same order, and takes as many of it."""

    def __init__(self, whole: Any, rank: int, size: int, seed: int) -> None:
        self._whole, self._rank, self._size, self._seed, self._epoch = whole, rank, size, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return math.ceil(len(self._whole) / self._size)

    def __iter__(self) -> Iterator[int]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(hash_of(self._seed, self._epoch))
            order = list(self._whole)
        return (order[(self._rank + n * self._size) % len(order)] for n in range(len(self)))


class _BatchShare:
    """Every worker reads the whole stream, and keeps one batch of every so many."""

    def __init__(self, whole: Any, rank: int, size: int) -> None:
        self._whole, self._rank, self._size = whole, rank, size
        self.dataset, self.set_epoch = whole.dataset, whole.set_epoch

    def __len__(self) -> int:
        return len(self._whole) // self._size

    def __iter__(self) -> Iterator[Any]:
        return (step[self._rank] for step in zip(*[iter(self._whole)] * self._size, strict=False))
