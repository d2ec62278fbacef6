"""NCCL between the workers' GPUs. It is tried before it is trusted.

It can fail where gloo works: under SLURM's --gpus-per-task=1, for one, where a worker may not open
the GPUs of its neighbours.
"""

import os
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from looseknit.cluster.addresses import interface_of

_POLL = 0.01


def gpu_behind(device: torch.device) -> str | None:
    """A name for it that all machines agree on, if NCCL can use it."""
    if device.type == "cuda" and dist.is_nccl_available():
        return str(torch.cuda.get_device_properties(device).uuid)
    return None


def nccl_group(store: dist.Store, rank: int, size: int, address: str, timeout: float) -> Any:
    """It connects at its first collective."""
    # Its watchdog would end the survivors of a loss before they could save.
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
    if interface := interface_of(address):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout = timedelta(seconds=timeout)
    options.config.blocking = 0  # a blocking communicator cannot be aborted while it connects
    return dist.ProcessGroupNCCL(store, rank, size, options)


def prove(nccl: Any, device: torch.device, seconds: float) -> None:
    """Raises unless a sum over all workers comes right. It may block until `nccl` is aborted."""
    ones, deadline = torch.ones(1, device=device), time.monotonic() + seconds
    work = nccl.allreduce([ones])
    while not work.is_completed():  # `wait` would tie the training's stream to one that may hang
        if time.monotonic() > deadline:
            raise TimeoutError(f"no answer in {seconds:g} s")
        time.sleep(_POLL)
    work.wait()
    if ones.item() != nccl.size():
        raise RuntimeError(f"{nccl.size()} ones added up to {ones.item():g}")
