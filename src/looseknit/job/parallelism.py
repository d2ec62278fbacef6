"""How the workers of one replica share their gradients: by the user's FSDP2 or DDP, or by ours."""

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from looseknit.cluster.mesh import replica_group
from looseknit.cluster.siblings import find_siblings
from looseknit.errors import UsageError
from looseknit.replica import Replica
from looseknit.replica.ownership import ReplicaSeat
from looseknit.replica.shards import is_sharded, part_of, reshard, sharded_modules
from looseknit.strategies.ddp import AdaptiveDDP

_REMEDY = "Start the script with `looseknit launch --replica-size K`, and give it"


def replica_of(module: nn.Module, optimizers: list[Optimizer]) -> Replica:
    """It refuses what would not train as one model."""
    siblings, model = find_siblings(), module
    if isinstance(module, DistributedDataParallel):
        model = module.module
        if module.process_group.size() != siblings.size:
            raise UsageError(
                "distribute replaces DistributedDataParallel. Pass the bare model. Or, to keep DDP "
                f"within a host: {_REMEDY} device_mesh=looseknit.replica_mesh()."
            )
    if any(type(part).__name__ == "FullyShardedDataParallel" for part in model.modules()):
        raise UsageError(f"Use fully_shard in place of FSDP. {_REMEDY} looseknit.replica_mesh().")
    reshard(model)
    replica = Replica(
        model, *optimizers, seat=ReplicaSeat(siblings.index, siblings.size, _broadcast)
    )
    replica.module = module
    if siblings.size > 1 and set(replica.trainable).difference(dict(model.named_parameters())):
        raise UsageError(
            "The workers of a replica cannot share the gradients of parameters that the optimizer "
            "has and the model has not. Register them on the model, and make the optimizer last."
        )
    for name, parameter in replica.parameters.items() if replica.is_sharded else ():
        _check_sharding(name, parameter, siblings.size, by_fsdp=bool(sharded_modules(model)))
    return replica


def within_replica(replica: Replica) -> nn.Module:
    """The module whose backward pass takes the mean gradient over the replica."""
    if replica.seat.size == 1 or replica.is_sharded or replica.module is not replica.model:
        return replica.module
    group = replica_group()
    return AdaptiveDDP(replica.model, group, lambda _, bucket: allreduce_hook(group, bucket))


def _check_sharding(name: str, parameter: Tensor, size: int, by_fsdp: bool) -> None:
    if not is_sharded(parameter) and not parameter.requires_grad:
        return
    if not (is_sharded(parameter) and by_fsdp):
        raise UsageError(
            f"Parameter {name} is not sharded by FSDP2, and others are sharded. Call fully_shard "
            "on the whole model last, and then make the optimizer."
        )
    part_of(parameter, 0)
    if (workers := parameter.device_mesh.size()) != size:  # type: ignore[attr-defined]
        raise UsageError(
            f"Parameter {name} is sharded over {workers} workers, and a replica has {size}. "
            f"{_REMEDY} mesh=looseknit.replica_mesh()."
        )


def _broadcast(tensor: Tensor, source: int) -> None:
    dist.broadcast(tensor, group=replica_group(), group_src=source)
