"""torch's DistributedDataParallel, with its compression hooks."""

import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from looseknit.cluster.group import Group
from looseknit.cluster.process_groups import new_process_group
from looseknit.errors import UsageError, unknown_name
from looseknit.replica import Replica
from looseknit.replica.shards import sharded_modules
from looseknit.strategies.base import Mixer, Strategy, require_at_least
from looseknit.strategies.ddp import AdaptiveDDP, reducing_by
from looseknit.strategies.policies import LOCK_STEP

log = logging.getLogger(__name__)

_COMPRESSIONS = ("none", "fp16", "powersgd")
_DEFAULT_RANK = 4
_POWERSGD_MEMORIES = ("error_dict", "p_memory_dict", "q_memory_dict")


@dataclass(frozen=True, kw_only=True)
class AllReduce(Strategy):
    """torch's DistributedDataParallel: every backward pass waits for the workers' mean gradient.

    Uncompressed, it trains as one process would on the whole batch.

    Args:
        compression: send gradients whole, in half precision, or as PowerSGD's low-rank factors.
        powersgd_rank: the rank of those factors. Default: 4.
    """

    name = "allreduce"
    _policy = LOCK_STEP._replace(shares_gradients=True)
    _sends_by_gloo = True
    compression: Literal["none", "fp16", "powersgd"] = "none"
    powersgd_rank: int | None = None

    def __post_init__(self) -> None:
        if self.compression not in _COMPRESSIONS:
            raise unknown_name("compression", str(self.compression), _COMPRESSIONS)
        if self.powersgd_rank is not None:
            require_at_least(1, powersgd_rank=self.powersgd_rank)
            if self.compression != "powersgd":
                raise UsageError("powersgd_rank has no effect unless compression is powersgd.")

    def _start(self, replica: Replica, group: Group) -> Mixer:
        if replica.is_sharded and self.compression == "powersgd":
            raise UsageError("PowerSGD needs whole gradients, and FSDP2 shards them. Choose fp16.")
        return AllReduceMixer(replica, group, self)


class AllReduceMixer(Mixer):
    def __init__(self, replica: Replica, group: Group, settings: AllReduce) -> None:
        super().__init__(replica.weights)
        self._replica, self._group, self._compression = replica, group, settings.compression
        self._process_group = new_process_group(group, of_counterparts=replica.is_sharded)
        self._powersgd = powerSGD_hook.PowerSGDState(
            self._process_group, settings.powersgd_rank or _DEFAULT_RANK, start_powerSGD_iter=2
        )

    def wrap(self, module: nn.Module, until_end: ExitStack) -> nn.Module:
        if set(map(id, self._replica.trainable.values())) - set(map(id, module.parameters())):
            raise UsageError(
                "allreduce cannot average parameters that the optimizer has and the model has not. "
                "Register them on the model, or choose another strategy."
            )
        if self._replica.is_sharded:
            for part in sharded_modules(module):
                part.set_all_reduce_hook(self._reduce_shard)
                until_end.callback(part.set_all_reduce_hook, None)
            return module
        if isinstance(module, DistributedDataParallel):
            until_end.enter_context(reducing_by(module, self._reduce))
            return module
        return AdaptiveDDP(module, self._process_group, self._reduce, self._forget_buckets)

    def idle(self, rounds: int) -> None:
        if rounds > self.rounds:
            raise UsageError(
                f"allreduce needs as many batches on every worker, but worker {self._group.rank} "
                f"stopped after {self.rounds} while another went on. Use job.loader, with "
                "drop_last=True if its batch size is 1, or any other strategy."
            )

    def settle(self, steps: list[int]) -> None:
        if self._group.founders > 1 and any(steps) and not self.rounds:
            raise UsageError(
                "allreduce averaged no gradient. Call job.model(x) in the loop, not model(x)."
            )
        if len(set(steps)) > 1:
            log.warning(
                "allreduce cannot follow a step that only some workers skip: after %s steps their "
                "weights differ, and are averaged. Any other strategy supports this.",
                steps,
            )

    def state_dict(self) -> dict[str, Any]:
        powersgd = self._powersgd
        memories = {name: getattr(powersgd, name) for name in _POWERSGD_MEMORIES}
        random = powersgd.rng.get_state()
        return {"rounds": self.rounds, "iter": powersgd.iter, "random": random} | memories

    def load_state_dict(self, state: dict[str, Any]) -> None:
        powersgd, device = self._powersgd, self.weights.device
        self.rounds, powersgd.iter = state["rounds"], state["iter"]
        powersgd.rng.set_state(state["random"])
        for name in _POWERSGD_MEMORIES:
            setattr(powersgd, name, {index: t.to(device) for index, t in state[name].items()})

    def _forget_buckets(self) -> None:
        """DDP has made new ones, and will sort them again after one step."""
        self._powersgd.iter = 0
        for name in _POWERSGD_MEMORIES:
            getattr(self._powersgd, name).clear()

    def _begin_round(self) -> None:
        self.rounds += 1
        self._group.report_rounds(self.rounds)

    def _reduce_shard(self, gradient: Tensor) -> None:
        """FSDP2 has reduced it within the replica."""
        self._begin_round()
        meter, replicas = self._group.meter, self._process_group.size()
        sent = gradient.div_(replicas).to(
            torch.half if self._compression == "fp16" else gradient.dtype
        )
        meter.add_sum(sent.nbytes, replicas)
        with meter.waiting():
            dist.all_reduce(sent, group=self._process_group)
        gradient.copy_(sent)

    def _reduce(self, state: None, bucket: dist.GradBucket) -> Future[Tensor]:
        if bucket.index() == 0:
            self._begin_round()
        if (gradient := bucket.buffer()).is_sparse:  # it is small already, and is not compressed
            self._group.meter.add_sum(gradient._values().nbytes, self._group.founders)
            return default_hooks.allreduce_hook(self._process_group, bucket)
        meter, size, hook = self._group.meter, bucket.buffer().nbytes, default_hooks.allreduce_hook
        if self._compression == "powersgd":
            with meter.waiting():
                return self._reduce_low_rank(bucket)
        if self._compression == "fp16":
            size, hook = 2 * bucket.buffer().numel(), default_hooks.fp16_compress_hook
        meter.add_sum(size, self._group.founders)
        future, began = hook(self._process_group, bucket), time.monotonic()
        if bucket.is_last():  # from here on, the backward pass only waits
            future.add_done_callback(lambda _: meter.add_wait(time.monotonic() - began))
        return future

    def _reduce_low_rank(self, bucket: dist.GradBucket) -> Future[Tensor]:
        state, index = self._powersgd, bucket.index()
        before, whole = state.total_numel_after_compression, bucket.buffer()
        future = powerSGD_hook.powerSGD_hook(state, bucket)
        numbers = state.total_numel_after_compression - before or whole.numel()
        self._group.meter.add_sum(numbers * whole.element_size(), self._group.founders)
        # The hook starts collectives from callbacks, and two buckets' would interleave.
        gradient = future.wait()
        if index in state.error_dict and not gradient.sum().isfinite():
            # An overflow that a GradScaler skips would stay in the error feedback for good.
            for name in _POWERSGD_MEMORIES:
                del getattr(state, name)[index]
        return future
