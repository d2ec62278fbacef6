"""What one hub carries on loopback: bytes between two hosts, and many light workers.

python benchmarks/hub_capacity.py
"""

import argparse
import multiprocessing
import os
import socket
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from hubs import Hub
from markdown_table import print_table

import looseknit
from looseknit.cluster.collectives import all_sum
from looseknit.cluster.group import join_group
from looseknit.cluster.limits import Limits

MEGABYTES, SUMS = 16, 16
STEPS, STEP_SECONDS = 60, 0.5


def add_up() -> float:
    """Each of two workers sends the vector's length in every sum."""
    with join_group(torch.device("cpu"), Limits()) as group:
        group.barrier(None)
        began = time.perf_counter()
        all_sum(group, lambda: [torch.ones(MEGABYTES * 10**6 // 4) for _ in range(SUMS)])
        return time.perf_counter() - began


def train_lightly() -> dict:
    began, model = time.perf_counter(), torch.nn.Linear(100, 100)
    optimizer, stamps = torch.optim.SGD(model.parameters(), 0.01), []
    with looseknit.distribute(model, optimizer) as job:
        for _ in range(STEPS):
            stamps.append(time.perf_counter())
            time.sleep(STEP_SECONDS)
            job.model(torch.randn(8, 100)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        ended = time.perf_counter()
    times = dict(
        start=stamps[0] - began, step=(ended - stamps[0]) / STEPS, end=time.perf_counter() - ended
    )
    return times | {"checksum": model.weight.double().sum().item()}


def run(hub: Hub, size: int, function: Callable[[], object]) -> tuple[list, float, float]:
    """Each worker is a member and a process. Also returns the server's CPU time, and the wall's."""
    jobs = [(hub.invite(f"w{rank:03}"), rank, size, function) for rank in range(size)]
    with multiprocessing.get_context("fork").Pool(size, maxtasksperchild=1) as pool:
        before, began = sum(hub.server().cpu_times()[:2]), time.perf_counter()
        results = pool.starmap_async(_as_worker, jobs, chunksize=1).get(900)
    return results, sum(hub.server().cpu_times()[:2]) - before, time.perf_counter() - began


def _as_worker(invitation: str, rank: int, size: int, function: Callable[[], object]) -> object:
    os.environ.update(LOOSEKNIT_INVITE=invitation, RANK=str(rank), WORLD_SIZE=str(size))
    return function()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=64)
    workers = parser.parse_args().workers
    torch.set_num_threads(1)
    with looseknit.distribute(model := torch.nn.Linear(1, 1), torch.optim.SGD(model.parameters())):
        pass  # so that the workers share what it imports
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as folder, Hub(Path(folder), address) as hub:
        carried, sums = 2 * MEGABYTES * SUMS, [run(hub.wait(), 2, add_up) for _ in range(3)]
        rate = carried / statistics.median(max(seconds) for seconds, _, _ in sums)
        cost = 1000 * statistics.median(cpu for _, cpu, _ in sums) / carried
        print(
            f"Two hosts: {rate:.0f} MB/s, and {cost:.1f} CPU seconds a GB at the hub.", flush=True
        )
        results, cpu, wall = run(hub, workers, train_lightly)
        megabytes = hub.server().memory_info().rss / 1e6
    slowest = [
        f"{max(result[key] for result in results):.2f} s" for key in ("start", "step", "end")
    ]
    models = len({result["checksum"] for result in results})
    print_table(
        ["workers", "to start", "a step", "to finish", "models", "the hub's CPU", "its memory"],
        [[str(workers), *slowest, str(models), f"{cpu / wall:.0%}", f"{megabytes:.0f} MB"]],
    )


if __name__ == "__main__":
    main()
