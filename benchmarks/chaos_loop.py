"""One worker of `chaos.py`: a user's own loop, with traps set inside looseknit."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn

import looseknit
from looseknit.cluster import collectives, group, links
from looseknit.job import barriers
from looseknit.job.recovery import transfer
from looseknit.runs import session
from looseknit.strategies import DiLoCo

EPOCHS = 6
MOMENTS = {
    "start-up": (group.Group, "barrier"),
    "step": (torch.optim.SGD, "zero_grad"),
    "exchange": (links.RoutedLink, "send"),
    "average": (collectives, "_summed"),
    "transfer": (transfer, "send_file"),
    "checkpoint": (os, "fsync"),
    "end": (barriers.Barriers, "finish"),
    "model": (session.Session, "finish"),
}
SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "thaw": signal.SIGSTOP}
SIGNALS |= {"leave": signal.SIGTERM, "stop": signal.SIGUSR1}


def build() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 1024), nn.BatchNorm1d(1024), nn.Tanh(), nn.Linear(1024, 1))


def train(run: Path, strategy: str, balance: bool, pace: float) -> int:
    """Returns the step that it began at."""
    x = torch.randn(240, 64, generator=torch.Generator().manual_seed(0))
    data, model = torch.utils.data.TensorDataset(x, x[:, :1]), build()
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.5)
    chosen = DiLoCo(sync_every=10) if strategy == "diloco" else strategy
    limits = dict(checkpoint_seconds=0.5, timeout=3, patience=30)
    with looseknit.distribute(model, optimizer, chosen, run=run, **limits) as job:
        loader, first = job.loader(data, 4, balance=balance, num_workers=int(pace > 0)), job.step
        for _ in job.epochs(EPOCHS):
            for inputs, targets in loader:
                optimizer.zero_grad()
                loss = nn.functional.mse_loss(job.model(inputs), targets)
                loss.backward()
                optimizer.step()
                time.sleep(pace)
            with job.averaged():
                job.mean(loss)
    return first


def set_trap(fault: dict, mark: Path) -> None:
    owner, name = MOMENTS[fault["moment"]]
    original, calls = getattr(owner, name), iter(range(10**9))

    def trapped(*args, **options):
        if next(calls) == fault["call"] and not mark.exists():
            mark.write_text(str(os.getpid()))
            if fault["kind"] in ("cut", "blip"):
                subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)
            elif fault["kind"] == "kill launcher":
                os.kill(os.getppid(), signal.SIGKILL)
            else:
                os.kill(os.getpid(), SIGNALS[fault["kind"]])
        return original(*args, **options)

    setattr(owner, name, trapped)


def main() -> None:
    place, run = map(Path, sys.argv[1:])
    schedule = json.loads((place / "schedule.json").read_text())
    for index, fault in enumerate(schedule["faults"]):
        if fault["rank"] == int(os.environ["RANK"]):
            set_trap(fault, place / f"fault{index}")
    train(run, schedule["strategy"], schedule["balance"], pace=0.06)


if __name__ == "__main__":
    main()
