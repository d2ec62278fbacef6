"""`Trainer(strategy=GossipStrategy())`."""

import copy
import itertools
import json
import os
from contextlib import ExitStack, closing
from typing import Any

import torch
from torch import Tensor

from looseknit.cluster.control.rendezvous import Rendezvous
from looseknit.cluster.environment import find_environment
from looseknit.cluster.limits import PATIENCE_SECONDS, SILENCE_SECONDS, Limits
from looseknit.cluster.placement import find_placement
from looseknit.cluster.reports import briefing
from looseknit.errors import UsageError, WorkerLostError, require_extra
from looseknit.integrations.joining import JobOptions
from looseknit.job import Job
from looseknit.strategies.base import Strategy

require_extra("lightning", "lightning")

from lightning.pytorch.strategies import ParallelStrategy  # noqa: E402
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher  # noqa: E402
from lightning.pytorch.utilities import rank_zero_only  # noqa: E402

__all__ = ["GossipStrategy"]


class GossipStrategy(ParallelStrategy):  # type: ignore[misc]
    """Workers gossip after each optimizer step, with no DDP and no process group.

    Each trains on its share of the data. Validation and checkpoints see the workers' mean model,
    and after `fit` each holds it. The arguments are those of `looseknit.distribute`.
    """

    is_distributed = True

    def __init__(
        self,
        strategy: str | Strategy = "gossip",
        *,
        min_workers: int | None = None,
        timeout: float = SILENCE_SECONDS,
        patience: float = PATIENCE_SECONDS,
    ) -> None:
        super().__init__()
        self.num_nodes = 1
        self._terms = JobOptions(strategy, min_workers, timeout, patience)
        self._job: Job | None = None
        self._waiting, self._training, self._validating = ExitStack(), ExitStack(), ExitStack()
        self._before: Rendezvous | None = None
        """Where workers meet until the job begins. After it, any of them may be gone."""
        self._exchanges, self._has_trained = itertools.count(), False

    # Workers

    @property
    def root_device(self) -> torch.device:
        devices = self.parallel_devices
        return devices[self.local_rank % len(devices)]

    @property
    def local_rank(self) -> int:
        """Under srun, Lightning would give all of a launcher's workers that task's."""
        placement = find_placement() if briefing() else None
        return placement.local_rank if placement else super().local_rank

    @property
    def is_global_zero(self) -> bool:
        return self._job.is_leader if self._job else rank_zero_only.rank == 0

    @property
    def global_rank(self) -> int:
        return self._place()[0]

    @property
    def world_size(self) -> int:
        return self._place()[1]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        """Each worker scores all of the data, so that metrics are exact with nothing exchanged."""
        shares = self.lightning_module.trainer.training
        rank, size = self._place() if shares else (0, 1)
        return {"rank": rank, "num_replicas": size}

    def _place(self) -> tuple[int, int]:
        if self._was_placed():
            placement = find_placement()
            return (placement.rank, placement.size) if placement else (0, 1)
        here = len(self.parallel_devices)
        return self.node_rank * here + self.local_rank, self.num_nodes * here

    def _was_placed(self) -> bool:
        """By `looseknit launch`, torchrun or SLURM. Otherwise Lightning starts the workers."""
        return "RANK" in os.environ or ("LOCAL_RANK" not in os.environ and bool(find_placement()))

    def _configure_launcher(self) -> None:
        if not self._was_placed() and self.world_size > 1:
            environment, here = self.cluster_environment, len(self.parallel_devices)
            if not environment.creates_processes_externally:
                self._launcher = _SubprocessScriptLauncher(environment, here, self.num_nodes)

    def set_world_ranks(self) -> None:
        if not self._has_trained:
            rank_zero_only.rank = self.global_rank

    def setup_environment(self) -> None:
        super().setup_environment()
        if self.world_size > 1 and not self._has_trained:
            os.environ.update(RANK=str(self.global_rank), WORLD_SIZE=str(self.world_size))
            if not self._before:
                environment = self._waiting.enter_context(closing(find_environment()))
                limits = Limits(self._terms.timeout, self._terms.patience)
                self._before = Rendezvous(environment, limits)

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        if trainer.training and len(self.optimizers) != 1:
            raise UsageError("GossipStrategy takes one optimizer, with any number of groups.")

    def teardown(self) -> None:
        """Lightning unsets WORLD_SIZE, which a later `validate` or `fit` needs."""
        size = os.environ.get("WORLD_SIZE")
        super().teardown()
        if size:
            os.environ["WORLD_SIZE"] = size

    def model_to_device(self) -> None:
        self.model.to(self.root_device)

    # The job

    def on_train_start(self) -> None:
        self._waiting.close()
        job = self._terms.job(
            self.lightning_module, self.optimizers[0], self.lightning_module.global_step
        )
        self._job, self._before, self._has_trained = self._training.enter_context(job), None, True

    def on_train_end(self) -> None:
        self._training.close()
        rank_zero_only.rank = 0 if self.is_global_zero else max(self.global_rank, 1)
        self._job = None

    def on_exception(self, exception: BaseException) -> None:
        self._job = None
        for stack in (self._validating, self._training):
            stack.__exit__(type(exception), exception, exception.__traceback__)

    def on_validation_start(self) -> None:
        if self._job:
            self._validating.enter_context(self._job.averaged())

    def on_validation_end(self) -> None:
        self._validating.close()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if not self._job or self._job._barriers.holding_mean:
            return super().lightning_module_state_dict()
        with self._job.averaged():
            return copy.deepcopy(super().lightning_module_state_dict())

    # What Lightning exchanges

    def barrier(self, name: str | None = None) -> None:
        self._gather(None)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """Of paths and plain values, from the leader."""
        first = self._gather(obj)[src]
        return obj if self.is_global_zero and not src else first

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not self._job or not isinstance(tensor, Tensor):
            return tensor
        name = str(getattr(reduce_op, "name", reduce_op) or "sum").lower()
        ways: dict[str, Any] = {"sum": torch.sum, "mean": torch.mean, "avg": torch.mean}
        ways |= {"max": torch.amax, "min": torch.amin}
        if name not in ways:
            raise UsageError(f"GossipStrategy reduces by {', '.join(ways)}, and not by {name}.")
        return ways[name](self.all_gather(tensor).double(), dim=0).to(tensor.dtype)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return (min if all else max)(self._gather(bool(decision)))

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if sync_grads:
            raise UsageError("GossipStrategy sends no gradients. Leave sync_grads out.")
        return tensor.new_tensor(self._gather(tensor.tolist()))

    def _gather(self, value: Any) -> list[Any]:
        if not self._job and not self._before:
            return [value]
        text = json.dumps(value, default=os.fspath)
        if self._job:
            return list(map(json.loads, self._job._barriers.gather(text)))
        assert self._before
        texts = self._before.gather(f"exchange{next(self._exchanges)}", text)
        if self._before.absent:
            raise WorkerLostError("Not every worker came as far as training.")
        return list(map(json.loads, texts.values()))
