"""One worker of a user's own loop: a small CNN on Fashion-MNIST. Worker 0 prints its result."""

import argparse
import gzip
import json
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from together import together
from torch import nn

BATCH_SIZE = 32
HELD_OUT = 10_000


def read(folder: Path, split: str) -> tuple[torch.Tensor, torch.Tensor]:
    def numbers(kind: str, offset: int) -> torch.Tensor:
        data = gzip.decompress((folder / f"{split}-{kind}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(data, np.uint8, offset=offset))

    images = numbers("images-idx3", 16).view(-1, 1, 28, 28)
    return images.float().div_(255).sub_(0.286).div_(0.353), numbers("labels-idx1", 8).long()


def cnn() -> nn.Module:
    def block(before: int, after: int) -> list[nn.Module]:
        convolution = nn.Conv2d(before, after, 3, padding=1)
        return [convolution, nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]

    head = [nn.Flatten(), nn.Linear(64 * 7 * 7, 256), nn.ReLU(), nn.Linear(256, 10)]
    return nn.Sequential(*block(1, 32), *block(32, 64), *head)


def convolutions() -> nn.Module:
    """Its weights are in many convolutions, where those of `cnn` are in one large matrix."""
    layers = []
    for before, after, stride in [
        (1, 16, 2),
        (16, 48, 2),
        (48, 96, 2),
        (96, 192, 2),
        (192, 192, 2),
    ]:
        layers += [nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(192, 10))


MODELS = {"cnn": cnn, "convolutions": convolutions}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("method", help="floor, ddp, powersgdRANK, or a looseknit strategy")
    parser.add_argument("--model", choices=MODELS, default="cnn")
    parser.add_argument("--steps", type=int, default=938)
    parser.add_argument("--lr", type=float, default=0.03)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--validate", action="store_true", help="score on held-out training images")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    (images, labels), (test_images, test_labels) = read(args.data, "train"), read(args.data, "t10k")
    if args.validate:
        images, test_images = images[:-HELD_OUT], images[-HELD_OUT:]
        labels, test_labels = labels[:-HELD_OUT], labels[-HELD_OUT:]
    torch.manual_seed(args.seed)
    model = MODELS[args.model]()
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9, nesterov=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    passes = args.steps * BATCH_SIZE * size // len(images) + 1
    order = torch.cat([torch.randperm(len(images)) for _ in range(passes)])
    batches = order[rank::size].split(BATCH_SIZE)[: args.steps]

    dist.barrier()
    began, stamps = time.perf_counter(), []
    with together(args.method, model, optimizer) as network:
        for batch in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()
            schedule.step()
            stamps.append(time.perf_counter())
    dist.barrier()
    seconds = time.perf_counter() - began

    del network  # were DDP the last to hold the group, torch could deadlock in freeing it
    model.eval()
    with torch.no_grad():
        scores = torch.cat([model(chunk) for chunk in test_images[rank::size].split(100)])
        loss = nn.functional.cross_entropy(scores, test_labels[rank::size], reduction="sum")
        totals = torch.stack([(scores.argmax(1) == test_labels[rank::size]).sum(), loss])
    dist.all_reduce(totals)
    if rank == 0:
        accuracy, loss = (totals.double() / len(test_labels)).tolist()
        step_ms = 1000 * (stamps[-1] - stamps[4]) / (len(stamps) - 5)
        print(json.dumps(dict(seconds=seconds, step_ms=step_ms, accuracy=accuracy, loss=loss)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
