"""One worker of `faults.py`. It notes the time of each step in a file named for its process."""

import argparse
import os
import socket
import time
from datetime import timedelta
from pathlib import Path

import torch
from fashion_loop import BATCH_SIZE, cnn, read
from torch import nn

import looseknit

RATE, WORKERS = 0.03, 4


def with_looseknit(model, optimizer, data, args, learn) -> None:
    with looseknit.distribute(model, optimizer, run=args.place / "run") as job:
        loader = job.loader(data, BATCH_SIZE, seed=args.seed, balance=True)
        for _ in job.epochs(args.epochs):
            for batch in loader:
                cosine = torch.tensor(torch.pi * job.progress).cos().item()
                optimizer.param_groups[0]["lr"] = RATE * (1 + cosine) / 2
                optimizer.zero_grad()
                learn(job.model, *batch)
                optimizer.step()


def with_torchft(model, optimizer, data, args, learn) -> None:
    import torchft

    def load(state: dict) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    socket.gethostname = lambda: args.address  # where its peers fetch state to recover
    (args.place / f"ready{os.environ['RANK']}").touch()
    while len(list(args.place.glob("ready*"))) < WORKERS:
        time.sleep(0.01)
    store = torch.distributed.TCPStore(args.address, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timeout=timedelta(seconds=args.torchft_timeout)),
        load,
        lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        timeout=timedelta(seconds=args.torchft_timeout),
        rank=0,
        world_size=1,
        store_addr=args.address,
        store_port=store.port,
        replica_id=os.environ["RANK"],
        hostname=args.address,
        init_sync=False,
    )
    # One flat gradient, and not torchft's DDP wrapper, whose hook raises when a peer is lost.
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    pieces = flat.split([parameter.numel() for parameter in model.parameters()])
    for parameter, piece in zip(model.parameters(), pieces, strict=True):
        parameter.grad = piece.view_as(parameter)
    committing = torchft.Optimizer(manager, optimizer)
    while True:
        committing.zero_grad(set_to_none=False)
        learn(model, *data[torch.randint(len(data), [BATCH_SIZE])])
        manager.allreduce(flat).wait()
        committing.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("place", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--address", help="this host's, to run torchft")
    parser.add_argument("--torchft-timeout", type=float, default=0.7, help="a step takes 0.5 s")
    args = parser.parse_args()
    rank = os.environ["RANK"]
    torch.manual_seed(args.seed)
    model, data = cnn(), torch.utils.data.TensorDataset(*read(args.data, "train"))
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9, nesterov=True)

    def learn(network: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> None:
        # It computes three times over: a worker that slept would lend its core to the others.
        times = 3 if (args.place / f"slow{rank}").exists() else 1
        for _ in range(times):
            (nn.functional.cross_entropy(network(images), labels) / times).backward()

    with (args.place / f"steps-{rank}-{os.getpid()}").open("w", buffering=1) as steps:
        optimizer.register_step_post_hook(lambda *_: print(time.time(), file=steps))
        (with_torchft if args.address else with_looseknit)(model, optimizer, data, args, learn)


if __name__ == "__main__":
    main()
