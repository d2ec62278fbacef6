"""The peak memory that a strategy adds to a worker, in copies of the weights. Linux only.

looseknit launch --workers 4 benchmarks/memory.py gossip
"""

import argparse
import os
import re
from pathlib import Path

import torch
from torch import nn

import looseknit

LAYERS, WIDTH = 12, 2048  # 200 MB, beside which threads and compiled kernels are small


def peak_bytes() -> int:
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def train(model: nn.Module, optimizer: torch.optim.Optimizer, width: int) -> None:
    for _ in range(10):
        optimizer.zero_grad(set_to_none=False)
        model(torch.randn(2, width)).square().mean().backward()
        optimizer.step()


def added_copies(strategy: str, width: int) -> float:
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(LAYERS)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    train(model, optimizer, width)
    alone = peak_bytes()
    with looseknit.distribute(model, optimizer, strategy) as job:
        train(job.model, optimizer, width)
        with job.averaged():
            pass
        added = job.sum({job.rank: peak_bytes() - alone})
    return max(added.values()) / sum(p.nbytes for p in model.parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("strategy")
    strategy = parser.parse_args().strategy
    added_copies(strategy, width=16)  # loads what does not grow with the model
    copies = added_copies(strategy, WIDTH)
    if os.environ.get("RANK", "0") == "0":
        print(f"{strategy}: {copies:.2f} copies")


if __name__ == "__main__":
    main()
