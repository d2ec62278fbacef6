"""Published rules that torch does not ship, as hooks on a user's optimizer."""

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
