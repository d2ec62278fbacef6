"""A worker's peak memory above a plain loop's, in copies of the weights. Linux only.

Four workers train 100M parameters with AdamW. One is killed and joins again, a signal makes all
save and stop, and the job resumes. It needs 14 GB of memory and 12 GB in TMPDIR.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from processes import LOOSEKNIT
from torch import nn

import looseknit

WORKERS, WIDTH = 4, 2048
ELASTIC = ("gossip", "adpsgd", "local", "diloco")
PHASES = ("training", "validation", "checkpoint", "resume", "join", "hosting a join", "finish")


def report(phase: str) -> None:
    """The peak since the last report."""
    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    print(json.dumps([phase, peak]) + "\n", end="", flush=True)
    Path("/proc/self/clear_refs").write_text("5")


@contextlib.contextmanager
def reporting(phase: str) -> Iterator[None]:
    try:
        yield
    finally:
        report(phase)


def train(model: nn.Module, optimizer: torch.optim.Optimizer, steps: int) -> None:
    for _ in range(steps):
        optimizer.zero_grad(set_to_none=False)
        model(torch.randn(2, WIDTH)).square().mean().backward()
        optimizer.step()


def first_life(job: looseknit.Job, optimizer: torch.optim.Optimizer, elastic: bool) -> None:
    if job.step:
        report("join")
    else:
        with reporting("training"):
            train(job.model, optimizer, 8)
        with reporting("validation"), job.averaged():
            pass
        if elastic and job.rank == WORKERS - 1:
            os.kill(os.getpid(), signal.SIGKILL)
    while job.sum(1) < WORKERS:
        with reporting("hosting a join"):
            time.sleep(2)
            train(job.model, optimizer, 1)
    with reporting("training"):
        train(job.model, optimizer, 3)
        job.sum(1)
    with reporting("checkpoint"):
        os.kill(os.getpid(), signal.SIGUSR1)
        train(job.model, optimizer, 3)


def work(stage: str, strategy: str, layers: int, run: str) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    torch.seed()
    if stage == "plain":
        train(model, optimizer, 8)
        report("plain")
        return
    # A long timeout, for machines with fewer cores than workers.
    with looseknit.distribute(model, optimizer, strategy, run=run, timeout=60) as job:
        if stage == "first":
            first_life(job, optimizer, strategy in ELASTIC)
        report("resume")
        with reporting("training"):
            train(job.model, optimizer, 2)
    report("finish")


def measure(strategy: str, layers: int) -> dict[str, int]:
    """For each phase, the highest peak of any worker."""
    launch, peaks = [*LOOSEKNIT, "launch", f"--workers={WORKERS}", "--max-restarts=1"], {}
    stages = [
        ("plain", [sys.executable], 0),
        ("first", launch, 128 + signal.SIGUSR1),
        ("again", launch, 0),
    ]
    with tempfile.TemporaryDirectory() as run:
        for stage, starter, code in stages:
            command = [*starter, __file__, strategy, f"--layers={layers}", "--stage", stage, run]
            result = subprocess.run(command, stdout=subprocess.PIPE, timeout=3600)
            if result.returncode != code:
                raise SystemExit(f"The stage {stage!r} exited with code {result.returncode}.")
            for phase, peak in map(json.loads, result.stdout.splitlines()):
                peaks[phase] = max(peak, peaks.get(phase, 0))
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("strategy", nargs="?", default="gossip")
    parser.add_argument("--layers", type=int, default=24, help="of 4.2M parameters each")
    parser.add_argument("--stage", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.stage:
        work(args.stage[0], args.strategy, args.layers, args.stage[1])
        return
    peaks, copy = measure(args.strategy, args.layers), 4 * args.layers * WIDTH**2
    print(f"A plain loop peaks at {peaks['plain'] / 1e6:,.0f} MB; a copy is {copy / 1e6:,.0f} MB.")
    print(f"\n| {args.strategy} | peak MB | extra copies |\n|---|---|---|")
    for phase in (phase for phase in PHASES if phase in peaks):
        extra = (peaks[phase] - peaks["plain"]) / copy
        print(f"| {phase} | {peaks[phase] / 1e6:,.0f} | {extra:.2f} |")


if __name__ == "__main__":
    main()
