"""What a script needs to know before `distribute`: which worker it is, and its replica's mesh."""

import atexit
import functools
import os
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist

from looseknit.cluster.addresses import LOOPBACK, interface_of
from looseknit.cluster.devices import choose_device
from looseknit.cluster.placement import find_placement
from looseknit.cluster.siblings import replica_store

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class WorkerInfo(NamedTuple):
    rank: int
    """In the whole job. torch's own `get_rank` gives the one in the replica."""
    world_size: int
    """As this worker starts."""
    device: torch.device


def worker() -> WorkerInfo:
    """This process's `rank`, `world_size` and `device`, for use before `distribute`.

    The device is this worker's GPU, which also becomes torch's current one, or else the CPU.

        model.to(looseknit.worker().device)
    """
    if placement := find_placement():
        return WorkerInfo(placement.rank, placement.size, choose_device("auto"))
    if dist.is_initialized():
        return WorkerInfo(dist.get_rank(), dist.get_world_size(), choose_device("auto"))
    return WorkerInfo(0, 1, choose_device("auto"))


def replica_mesh(device_type: str | None = None) -> "DeviceMesh":
    """The `DeviceMesh` of this worker's replica, for FSDP2 or DDP. It waits for the others in it.

    A replica is the workers that `--replica-size` makes hold one copy of the model together.

        fully_shard(model, mesh=looseknit.replica_mesh())

    Unless the script has opened one, they also become torch's default process group.

    Args:
        device_type: "cpu" or "cuda". Default: that of `looseknit.worker().device`.
    """
    return _mesh(device_type or worker().device.type)


@functools.cache
def replica_group() -> dist.ProcessGroup:
    store, index, size = replica_store()
    if dist.is_initialized():
        own: dist.ProcessGroup = dist.new_subgroups(size)[0]
        return own
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    loopback = interface_of(LOOPBACK)
    if has_nccl:  # NCCL reads it once, and allreduce needs the launcher's choice if it made one
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={loopback}")
    before, os.environ["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME"), loopback
    try:
        backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
        dist.init_process_group(backend, store=store, rank=index, world_size=size)
    finally:
        del os.environ["GLOO_SOCKET_IFNAME"]
        os.environ.update({"GLOO_SOCKET_IFNAME": before} if before else {})
    atexit.register(_close_default_group)
    assert dist.group.WORLD is not None
    return dist.group.WORLD


@functools.cache
def _mesh(device_type: str) -> "DeviceMesh":
    from torch.distributed.device_mesh import DeviceMesh

    return DeviceMesh.from_group(replica_group(), device_type, mesh_dim_names=("replica",))


def _close_default_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
