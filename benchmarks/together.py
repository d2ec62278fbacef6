"""One loop under any method, and its workers on hosts with shaped links. Needs root."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from hubs import Hub
from namespaces import slow_network
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

from looseknit import distribute
from looseknit.strategies import DiLoCo


@contextlib.contextmanager
def together(
    method: str, model: nn.Module, optimizer: torch.optim.Optimizer
) -> Iterator[nn.Module]:
    """`method` is alone, floor, ddp, powersgdRANK, dilocoEVERY,RATE,MOMENTUM, or a strategy.

    DDP and PowerSGD are plain torch, with no looseknit under them.
    """
    if method == "alone":
        yield model
    elif method == "floor":
        yield model
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                dist.all_reduce(tensor.div_(dist.get_world_size()))
    elif method == "ddp" or method.startswith("powersgd"):
        # PowerSGD over gloo aborts with more than one bucket.
        wrapped = nn.parallel.DistributedDataParallel(
            model,
            bucket_cap_mb=None if method == "ddp" else 100,
            gradient_as_bucket_view=True,
            forward_sync_buffers=False,
            init_sync=False,
        )
        if method != "ddp":
            rank = int(method.removeprefix("powersgd"))
            state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2)
            wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        yield wrapped
    else:
        with distribute(model, optimizer, _strategy(method)) as job:
            yield job.model


def _kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def _strategy(method: str) -> str | DiLoCo:
    if not method.startswith("diloco") or method == "diloco":
        return method
    every, rate, momentum = method.removeprefix("diloco").split(",")
    return DiLoCo(sync_every=int(every), outer_lr=float(rate), outer_momentum=float(momentum))


def run_workers(
    script: Sequence[str], workers: int, mbit: float | None, delay_ms: int = 0, hub: bool = False
) -> dict[str, float]:
    """What worker 0 prints, and the `megabytes` that a worker sent. No `mbit` means loopback.

    A `hub` is as far from each worker as they would be from each other, on a link of any rate.
    """
    hosts = workers if mbit else 1
    with slow_network(hosts, mbit, delay_ms, hub) as network, contextlib.ExitStack() as stack:
        processes, invitations = [], [""] * workers
        if hub:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            place = network.command(hosts, [])
            running = stack.enter_context(
                Hub(folder, f"{network.address(hosts)}:4443", prefix=place)
            )
            invitations = [running.wait().invite(f"host{rank}") for rank in range(workers)]
        for rank in range(workers):
            environment = os.environ | {
                "RANK": str(rank),
                "WORLD_SIZE": str(workers),
                "MASTER_ADDR": network.address(0) if mbit else "127.0.0.1",
                "MASTER_PORT": "29500",
                "GLOO_SOCKET_IFNAME": "eth0" if mbit else "lo",
                "LOOSEKNIT_INVITE": invitations[rank],
                "OMP_NUM_THREADS": "1",
                "TORCH_CPP_LOG_LEVEL": "ERROR",
            }
            placed = network.command(rank % hosts, [sys.executable, *script])
            process = subprocess.Popen(
                placed, env=environment, stdout=subprocess.PIPE, process_group=0
            )
            stack.enter_context(process)
            stack.callback(_kill_group, process.pid)
            processes.append(process)
        outputs = [process.communicate(timeout=3600)[0] for process in processes]
        if any(process.returncode for process in processes):
            raise SystemExit(f"{' '.join(script)} failed.")
        sent = {"megabytes": network.bytes_sent() / workers / 1e6} if mbit else {}
    return json.loads(outputs[0]) | sent
