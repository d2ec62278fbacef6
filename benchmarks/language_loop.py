"""One worker of a user's own loop: a GPT with plain AdamW. Worker 0 prints its result."""

import argparse
import json
import math
import time
from pathlib import Path

import torch
import torch.distributed as dist
from gpt import CONTEXT, GPT, Adapted, MuonAndAdamW, next_token_loss
from language_peers import Hivemind, SparseLoCo, momentum_after
from safetensors.torch import load_file
from together import together

from looseknit.strategies.gossip import momentum

WARM_UP = 50


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokens", type=Path, help="a safetensors file with train, valid and test")
    parser.add_argument(
        "method", help="ddp-momentum, sparseloco, hivemindEVERY, or see together.py"
    )
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--batch", type=int, default=8, help="windows for each worker")
    parser.add_argument("--width", type=int, default=96)
    parser.add_argument("--muon", action="store_true")
    parser.add_argument("--adapt", metavar="MODEL", help="train LoRA adapters of this model")
    parser.add_argument("--scored", type=int, default=512, help="windows of each held-out text")
    return parser.parse_args()


@torch.no_grad()
def held_out_loss(model: torch.nn.Module, text: torch.Tensor, count: int) -> torch.Tensor:
    """Of windows from all over the text."""
    windows = text.unfold(0, CONTEXT + 1, len(text) // count)[:count].long()
    return torch.stack([next_token_loss(model, batch) for batch in windows.split(8)]).mean()


def main() -> None:
    args = arguments()
    dist.init_process_group("gloo")
    rank, size, texts = dist.get_rank(), dist.get_world_size(), load_file(args.tokens)
    # Workers that train alone are so many more seeds.
    torch.manual_seed(args.seed + rank * (args.method == "alone"))
    model = Adapted(args.adapt) if args.adapt else GPT(args.width)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if args.method == "sparseloco":  # the gain that gossip would give it
        args.lr *= math.sqrt(size)
    if args.muon:
        optimizer = MuonAndAdamW(model, args.lr)
    else:
        optimizer = torch.optim.AdamW(trained, args.lr, betas=(0.9, 0.95))

    def rate(step: int) -> float:
        warm = (step + 1) / min(WARM_UP, args.steps / 10)
        return min(warm, 1) * (0.55 + 0.45 * math.cos(math.pi * step / args.steps))

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    windows = texts["train"].unfold(0, CONTEXT + 1, 1)
    batches = torch.randint(len(windows), (args.steps, size, args.batch))[:, rank]
    if args.method == "ddp-momentum":
        momentum_after(optimizer, momentum.AT_ONCE, momentum.released(0.9))
        context = together("ddp", model, optimizer)
    elif args.method == "sparseloco":
        SparseLoCo(optimizer)
        context = together("floor", model, optimizer)
    elif args.method.startswith("hivemind"):
        optimizer = Hivemind(optimizer, every=int(args.method.removeprefix("hivemind")))
        context = together("floor", model, optimizer)  # it has no final average of its own
    else:
        context = together(args.method, model, optimizer)

    dist.barrier()
    began, stamps, updating = time.perf_counter(), [], 0.0
    with context as network:
        for batch in batches:
            optimizer.zero_grad()
            next_token_loss(network, windows[batch].long()).backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            updating -= time.thread_time()
            optimizer.step()
            updating += time.thread_time()
            schedule.step()
            stamps.append((time.perf_counter(), time.thread_time()))
    dist.barrier()
    seconds = time.perf_counter() - began

    if isinstance(optimizer, Hivemind):
        optimizer.close()
    del network, context  # were DDP the last to hold the group, torch could deadlock in freeing it
    model.eval()
    losses = torch.zeros(size, 2)
    if rank == 0 or args.method == "alone":
        for column, name in enumerate(["valid", "test"]):
            losses[rank, column] = held_out_loss(model, texts[name], args.scored)
    dist.all_reduce(losses)
    if rank == 0:
        wall, cpu = (1000 * (stamps[-1][i] - stamps[4][i]) / (len(stamps) - 5) for i in (0, 1))
        result = dict(seconds=seconds, step_ms=wall, cpu_ms=cpu)
        result |= dict(update_cpu_ms=1000 * updating / args.steps)
        result |= dict(weights=sum(parameter.numel() for parameter in trained))
        result |= dict(valid=losses[0, 0].item(), test=losses[0, 1].item())
        print(json.dumps(result | {"tests": losses[:, 1].tolist()} if losses[-1, 1] else result))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
