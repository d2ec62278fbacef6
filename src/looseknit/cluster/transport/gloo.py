"""Process groups over any set of workers, apart from torch's global one."""

import contextlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from looseknit.cluster.transport.forks import hidden_from_forks

_UNUSED_TAG = 9999


def gloo_group(
    store: dist.Store, rank: int, size: int, address: str, timeout: float, threads: int
) -> Any:
    """Blocks until all `size` workers have called it. Each thread runs one collective at a time."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout, options._threads = timedelta(seconds=timeout), threads
    with hidden_from_forks():
        options._devices = [gloo.create_device(hostname=address)]
        return gloo(store, rank, size, options)


def sever(group: Any) -> None:
    """Close a gloo group's sockets, which fails its operations here and at the other ends.

    `abort` and `shutdown` wake nobody; a receive that times out does.
    """
    for peer in set(range(group.size())) - {group.rank()}:
        with contextlib.suppress(RuntimeError):
            group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def with_collectives(gloo: Any, store: dist.Store, nccl: Any = None) -> dist.ProcessGroup:
    """The group that DDP takes. GPU tensors go by `nccl` if there is one, and all else by gloo."""
    kinds = dist.ProcessGroup.BackendType
    kind, on_gpus = (kinds.GLOO, gloo) if nccl is None else (kinds.NCCL, nccl)
    group: Any = dist.ProcessGroup(store, gloo.rank(), gloo.size())
    group._set_default_backend(kind)
    group._register_backend(torch.device("cpu"), kinds.GLOO, gloo)
    group._register_backend(torch.device("cuda"), kind, on_gpus)
    return group
