"""Process groups of torch's, for DDP and for factorization machines, which need every worker."""

import os
import re
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from looseknit.cluster.addresses import interface_of
from looseknit.cluster.group import Group
from looseknit.cluster.hub.invitation import refusal_of
from looseknit.cluster.transport.gloo import gloo_group, sever, with_collectives
from looseknit.errors import WorkerLostError

_THREADS = 4
_EXPLAINING_SECONDS = 4.0
_BROKEN_GROUP = re.compile("gloo/transport|caused pair closure")


def new_process_group(group: Group) -> dist.ProcessGroup:
    """Of all the founders. Its operations fail once one of them is lost."""
    gpu, limits, open_store = None, group.limits, group.environment.open_store
    if open_store is None:
        raise refusal_of("A process group of torch's")
    if group.device.type == "cuda" and dist.is_nccl_available():
        gpu = str(torch.cuda.get_device_properties(group.device).uuid)
    gpus = group.barrier(gpu)
    group.require_all()
    nccl = len(set(gpus.values()) - {None}) == len(gpus) > 1  # it shares no GPU
    if nccl:  # its watchdog would end the survivors of a loss before they could save
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
    if nccl and (interface := interface_of(group.host)):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    connected: Future[tuple[dist.Store, Any]] = Future()

    def connect() -> None:
        try:
            store = open_store(f"{group.environment.job}/group{group.barriers}")
            gloo = gloo_group(store, group.id, len(gpus), group.host, limits.lease, _THREADS)
            connected.set_result((store, gloo))
        except (OSError, RuntimeError) as error:
            connected.set_exception(WorkerLostError(f"The workers cannot connect: {error}"))
        group.agent.notify()

    group.runtime.spawn(connect)
    group.await_members(connected.done)
    store, gloo = connected.result()
    gloo.set_timeout(timedelta(seconds=limits.patience))
    process_group, unbroken = with_collectives(gloo, store, nccl, limits.patience), [gloo]

    def break_up() -> None:
        while unbroken:
            sever(unbroken.pop())
            if nccl:
                group.runtime.spawn(process_group.abort)  # it may block for minutes

    group.on_loss.append(break_up)
    group.refresh()
    if group.first_loss():
        raise WorkerLostError(group.first_loss())
    return process_group


def explain(group: Group, error: BaseException) -> WorkerLostError | None:
    """The loss behind an error from a link or from a process group, if that is what it is."""
    in_gloo = isinstance(error, RuntimeError) and _BROKEN_GROUP.search(str(error))
    if not isinstance(error, WorkerLostError) and not in_gloo:
        return None
    group.wait(group.first_loss, seconds=_EXPLAINING_SECONDS)
    unexplained = "A connection between two workers broke, or one kept the others waiting too long."
    return WorkerLostError(group.first_loss() or (unexplained if in_gloo else str(error)))
