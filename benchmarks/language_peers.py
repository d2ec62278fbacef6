"""Published rules that torch does not ship, as hooks on a user's optimizer."""

import logging
import os
import socket

import torch
import torch.distributed as dist
from torch.nn.utils import parameters_to_vector

EVERY, CHUNK, KEPT, ERROR_DECAY = 15, 4096, 96, 0.95
"""With 4 workers, and 11 bits for each kept number and its place, that is 0.05 bits a step."""


def momentum_after(optimizer: torch.optim.Optimizer, at_once: float, released: float) -> None:
    """The momentum that gossip gives AdamW, for DDP to have too."""
    (group,) = optimizer.param_groups
    group["betas"] = 0.0, group["betas"][1]
    weights = [parameter.detach() for parameter in group["params"]]
    before, ahead = [w.clone() for w in weights], [w.clone() for w in weights]

    def after_step(*_: object) -> None:
        for weight, old, target in zip(weights, before, ahead, strict=True):
            target += weight - old
            old.copy_(weight.lerp_(old, 1 - at_once).lerp_(target, released))

    optimizer.register_step_post_hook(after_step)


class SparseLoCo:
    """Its rule (Sarfi et al., 2025), with the messages summed uncoded: so only its loss counts."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._weights = [parameter.detach() for parameter in optimizer.param_groups[0]["params"]]
        self._anchor = parameters_to_vector(self._weights)
        self._error = torch.zeros(len(self._anchor) + -len(self._anchor) % CHUNK)
        self._steps = 0
        optimizer.register_step_post_hook(self._after_step)

    def _after_step(self, *_: object) -> None:
        self._steps += 1
        if self._steps % EVERY:
            return
        self._error.mul_(ERROR_DECAY)
        self._error[: len(self._anchor)] += parameters_to_vector(self._weights) - self._anchor
        chunks = self._error.view(-1, CHUNK)
        sizes, places = chunks.abs().topk(KEPT)
        sizes = sizes.view(-1, 2, KEPT // 2).mean(-1).repeat_interleave(KEPT // 2, 1)  # 2 bits
        sent = torch.zeros_like(chunks).scatter_(1, places, sizes).mul_(chunks.sign())
        chunks -= sent
        dist.all_reduce(sent)
        self._anchor += sent.view(-1)[: len(self._anchor)] / dist.get_world_size()
        pieces = self._anchor.split([weight.numel() for weight in self._weights])
        for weight, piece in zip(self._weights, pieces, strict=True):
            weight.copy_(piece.view_as(weight))


class Hivemind:
    """Local steps, and averages in the background, by the averager that its `Optimizer` uses.

    That class would make the next step wait for each average. It also plans its rounds by the
    clock, and lost most of them to timeouts on so short a run.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, every: int) -> None:
        import hivemind

        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((os.environ["MASTER_ADDR"], 9))
            own = [f"/ip4/{probe.getsockname()[0]}/tcp/0"]
        first = torch.zeros(256, dtype=torch.uint8)
        if not dist.get_rank():
            self._dht = hivemind.DHT(host_maddrs=own, start=True)
            address = str(self._dht.get_visible_maddrs()[0]).encode()
            first[: len(address)] = torch.tensor(list(address))
        dist.broadcast(first, 0)
        if dist.get_rank():
            peers = [bytes(first.tolist()).rstrip(b"\0").decode()]
            self._dht = hivemind.DHT(initial_peers=peers, host_maddrs=own, start=True)
        self._averager = hivemind.optim.state_averager.TrainingStateAverager(
            dht=self._dht,
            optimizer=optimizer,
            initialize_optimizer=False,
            delta_rule_averaging=True,
            prefix="language",
            target_group_size=dist.get_world_size(),
            compression=hivemind.compression.Float16Compression(),
            allreduce_timeout=8.0,
            status_loglevel=logging.DEBUG if dist.get_rank() else logging.INFO,
            start=True,
        )
        self._averager.step(averaging_round=True)  # untimed: its first round is often slow
        self.zero_grad, self._every, self._steps = optimizer.zero_grad, every, 0

    def step(self) -> None:
        self._steps += 1
        self._averager.optimizer.step()
        self._averager.step(averaging_round=self._steps % self._every == 0, delay_averaging=True)

    def close(self) -> None:
        self._averager.step(wait_for_delayed_updates=True)
        self._averager.shutdown()
        self._dht.shutdown()
