"""`Trainer(strategy=GossipStrategy())`."""

import copy
import json
import os
from typing import Any

import torch
from torch import Tensor

from looseknit.cluster.hub.invitation import INVITE_VARIABLE
from looseknit.cluster.limits import PATIENCE_SECONDS, SILENCE_SECONDS
from looseknit.cluster.placement import find_placement
from looseknit.cluster.reports import briefing
from looseknit.errors import UsageError, require_extra
from looseknit.integrations.member import Member, RunOption
from looseknit.strategies.base import Strategy

require_extra("lightning", "lightning")

from lightning.pytorch.strategies import ParallelStrategy  # noqa: E402
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher  # noqa: E402
from lightning.pytorch.utilities import rank_zero_only  # noqa: E402

from looseknit.integrations.lightning_loop import FitLoop  # noqa: E402

__all__ = ["GossipStrategy"]

_SEEDS_APART = 1_000_003  # the sampler adds the epoch


class GossipStrategy(ParallelStrategy):  # type: ignore[misc]
    """For Lightning: `Trainer(strategy=GossipStrategy())`.

    Workers gossip after each optimizer step, with no DDP and no process group.
    Each trains on its share of the data. Validation and checkpoints see the workers' mean model,
    and after `fit` each holds it. The arguments are those of `looseknit.distribute`, but `run`
    is by default a folder in the trainer's `default_root_dir`.
    """

    is_distributed = True

    def __init__(
        self,
        strategy: str | Strategy = "gossip",
        *,
        run: RunOption = True,
        min_workers: int | None = None,
        timeout: float = SILENCE_SECONDS,
        patience: float = PATIENCE_SECONDS,
    ) -> None:
        super().__init__()
        self.num_nodes = 1
        self._member = Member(strategy, run, min_workers, timeout, patience)
        self._has_trained = False
        self._unnamed: list[Any] = []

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
        return job.is_leader if (job := self._member.job) else rank_zero_only.rank == 0

    @property
    def global_rank(self) -> int:
        return self._rank_and_size()[0]

    @property
    def world_size(self) -> int:
        return self._rank_and_size()[1]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        """Each worker scores all of the data, so that metrics are exact with nothing exchanged."""
        if not self.lightning_module.trainer.training:
            return {"rank": 0, "num_replicas": 1}
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) + self._member.order * _SEEDS_APART
        return {"rank": self.global_rank, "num_replicas": self.world_size, "seed": seed}

    def _rank_and_size(self) -> tuple[int, int]:
        if self._was_placed():
            return self._member.share, self._member.shares
        here = len(self.parallel_devices)
        return self.node_rank * here + self.local_rank, self.num_nodes * here

    def _was_placed(self) -> bool:
        """By `looseknit launch`, torchrun, SLURM or a hub. Otherwise Lightning starts them."""
        if "RANK" in os.environ or os.environ.get(INVITE_VARIABLE):
            return True
        return "LOCAL_RANK" not in os.environ and bool(find_placement())

    def _configure_launcher(self) -> None:
        if not self._was_placed() and self.world_size > 1:
            environment, here = self.cluster_environment, len(self.parallel_devices)
            if not environment.creates_processes_externally:
                self._launcher = _SubprocessScriptLauncher(environment, here, self.num_nodes)

    def set_world_ranks(self) -> None:
        if not self._has_trained:
            rank_zero_only.rank = self._member.rank if self._was_placed() else self.global_rank

    def setup_environment(self) -> None:
        super().setup_environment()
        trainer = self.lightning_module.trainer
        if self.world_size > 1 and not self._was_placed():
            os.environ.update(RANK=str(self.global_rank), WORLD_SIZE=str(self.world_size))
        if trainer.training or not self._has_trained:  # afterwards, any worker may be gone
            self._member.begin_setup()
            self.set_world_ranks()
        callbacks = trainer.checkpoint_callbacks
        self._unnamed = [each for each in callbacks if getattr(each, "dirpath", "") is None]

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        if trainer.training:
            self._has_trained = True
            trainer.fit_loop.run = lambda: FitLoop(trainer, self._member, self._unnamed).run()

    def teardown(self) -> None:
        """Lightning unsets WORLD_SIZE, which a later `validate` or `fit` needs."""
        if self.lightning_module and vars(self.lightning_module.trainer.fit_loop).pop("run", None):
            self._member.end_setup()
        size = os.environ.get("WORLD_SIZE")
        super().teardown()
        if size:
            os.environ["WORLD_SIZE"] = size

    def model_to_device(self) -> None:
        self.model.to(self.root_device)

    # The mean model, and figures

    def pre_backward(self, closure_loss: Tensor) -> None:
        accumulated = self.lightning_module.trainer.accumulate_grad_batches
        self._member.show_loss(closure_loss.detach() * accumulated)

    def on_validation_start(self) -> None:
        self._member.validating.enter_context(self._member.averaged())

    def on_validation_end(self) -> None:
        if self._member.job:
            self._member.record(self.lightning_module.trainer.callback_metrics)
        self._member.validating.close()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if not self._member.has_own_weights:
            return super().lightning_module_state_dict()
        with self._member.averaged():
            return copy.deepcopy(super().lightning_module_state_dict())

    # What Lightning exchanges

    def barrier(self, name: str | None = None) -> None:
        self._member.gather(None)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """Of paths and plain values, from the leader."""
        if src:
            raise UsageError("GossipStrategy broadcasts only from the leader. Leave src out.")
        sent, own = self._member.gather(obj)[0], json.dumps(obj, default=str)
        return obj if sent == json.loads(own) else sent

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not self._member.job or not isinstance(tensor, Tensor):
            return tensor
        name = str(getattr(reduce_op, "name", reduce_op) or "sum").lower()
        ways: dict[str, Any] = {"sum": torch.sum, "mean": torch.mean, "avg": torch.mean}
        ways |= {"max": torch.amax, "min": torch.amin}
        if name not in ways:
            raise UsageError(f"GossipStrategy reduces by {', '.join(ways)}, and not by {name}.")
        return ways[name](self.all_gather(tensor).double(), dim=0).to(tensor.dtype)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return (min if all else max)(self._member.gather(bool(decision)))

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if sync_grads:
            raise UsageError("GossipStrategy sends no gradients. Leave sync_grads out.")
        trainer = self.lightning_module.trainer
        if trainer.evaluating or trainer.sanity_checking:  # each worker has scored all of the data
            return tensor.detach()[None]
        return tensor.new_tensor(self._member.gather(tensor.tolist()))
