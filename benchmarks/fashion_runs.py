"""Runs `fashion_loop.py` on four workers over a given link."""

import contextlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from namespaces import slow_network

WORKERS = 4
STEPS_AN_EPOCH = 469
SEEDS = (0, 1, 2)
DELAYED = "100 Mbit/s, 40 ms"


@dataclass(frozen=True)
class Link:
    mbit: int | None
    """None is loopback."""
    delay_ms: int = 0


LINKS = {
    "100 Mbit/s": Link(100),
    "1 Gbit/s": Link(1000),
    "loopback": Link(None),
    DELAYED: Link(100, 40),
}


def step_ms(data: Path, method: str, link: str) -> float:
    """From a short run: shorter still where every step sends the whole model slowly."""
    heavy = method in ("ddp", "allreduce", "sgp", "osgp", "dpsgd")
    slow = link == DELAYED or (heavy and LINKS[link].mbit == 100)
    return run(data, method, link, 20 if slow else 105)["step_ms"]


def run(data: Path, method: str, link_name: str, steps: int, *options: str) -> dict[str, float]:
    """The loop's result, with `megabytes` that one worker sent where there is a wire to count."""
    script = Path(__file__).with_name("fashion_loop.py")
    command = [sys.executable, str(script), str(data), method, f"--steps={steps}", *options]
    link = LINKS[link_name]
    hosts = WORKERS if link.mbit else 1
    with slow_network(hosts, link.mbit, link.delay_ms) as network, contextlib.ExitStack() as stack:
        workers = []
        for rank in range(WORKERS):
            environment = os.environ | {
                "RANK": str(rank),
                "WORLD_SIZE": str(WORKERS),
                "MASTER_ADDR": network.address(0) if link.mbit else "127.0.0.1",
                "MASTER_PORT": "29500",
                "GLOO_SOCKET_IFNAME": "eth0" if link.mbit else "lo",
                "OMP_NUM_THREADS": "1",
                "TORCH_CPP_LOG_LEVEL": "ERROR",
            }
            placed = network.command(rank % hosts, command)
            worker = subprocess.Popen(placed, env=environment, stdout=subprocess.PIPE)
            stack.enter_context(worker)
            stack.callback(worker.kill)
            workers.append(worker)
        outputs = [worker.communicate(timeout=120 + steps)[0] for worker in workers]
        if any(worker.returncode for worker in workers):
            raise SystemExit(f"{method} failed.")
        sent = {"megabytes": network.bytes_sent() / WORKERS / 1e6} if link.mbit else {}
    result = {"steps": steps} | json.loads(outputs[0]) | sent
    print(method, link_name, *options, json.dumps(result), file=sys.stderr, flush=True)
    return result
