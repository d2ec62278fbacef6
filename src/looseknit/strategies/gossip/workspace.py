"""The arithmetic of a swap, a stack at a time, in the room of a few stacks."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from looseknit.replica import Weights
from looseknit.strategies.gossip import codec
from looseknit.strategies.gossip.codec import Format
from looseknit.strategies.gossip.momentum import AT_ONCE
from looseknit.strategies.gossip.stacks import Stack, divide

Pending = Callable[[], Mapping[Tensor, Tensor] | None]
Code = tuple[Format, Tensor]

# Both ends round a reference alike, and x - r holds what that left out, so half precision costs
# only a little noise. From this many weights on, the memory matters more.
_LARGE_MODEL = 1 << 24
_LARGEST_HALF = torch.finfo(torch.float16).max


class Workspace:
    """What is mixed, x, is the weights plus the moves that momentum has yet to make."""

    def __init__(self, weights: Weights, pending: Pending, seed: int) -> None:
        self._weights, self._pending = weights, pending
        self.device = weights.device
        self.parts = divide([tensor.shape for tensor in weights.tensors()])
        stacks = [stack for part in self.parts for stack in part.stacks]
        self.length = sum(stack.shape.length for stack in stacks)
        longest = max((stack.shape.length for stack in stacks), default=0)
        self._room = torch.empty(3, longest, dtype=weights.dtype, device=self.device)
        self._vectors = {stack: self._room[:, : stack.shape.length].unbind() for stack in stacks}
        self._views = {stack: stack.views(self._vectors[stack][0]) for stack in stacks}
        self._generator = torch.Generator(self.device).manual_seed(seed)
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

    def is_readable(self) -> bool:
        return self._pending() is not None

    def reference(self, stack: Stack, zero: bool) -> Tensor:
        """For a new link: the weights as they are, or else zeros."""
        halved = stack.has_factors and self._weights.count >= _LARGE_MODEL
        values = self._vectors[stack][0].zero_()
        if not zero:
            torch._foreach_copy_(self._views[stack], self._tiles(stack)[0])
        return values.clamp_(-_LARGEST_HALF, _LARGEST_HALF).half() if halved else values.clone()

    def encode(self, stack: Stack, reference: Tensor, form: Format) -> Tensor:
        """The code of x - r."""
        if not form.levels:
            return torch.empty(0, dtype=torch.uint8, device=self.device)
        x, views, (tiles, moves) = self._vectors[stack][0], self._views[stack], self._tiles(stack)
        x[math.prod(stack.shape) if stack.has_factors else 0 :].zero_()  # the padding
        torch._foreach_copy_(views, tiles)
        if moves:
            torch._foreach_add_([views[i] for i in moves], [m.to(x.device) for m in moves.values()])
        if self._stream is None:
            return codec.encode(x.sub_(reference), stack.shape, form, self._generator)
        difference = x - reference  # a copy, since the weights move on while it is coded
        difference.record_stream(self._stream)
        with self.coding_stream():
            code = codec.encode(difference, stack.shape, form, self._generator)
        code.record_stream(torch.cuda.current_stream(self.device))
        return code

    @contextlib.contextmanager
    def coding_stream(self) -> Iterator[None]:
        """On a GPU, what is done in here runs beside the next step."""
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            yield

    def land(
        self, stack: Stack, reference: Tensor, ours: Code, theirs: Code, share: float, pull: float
    ) -> None:
        """x += share * (theirs - ours), and r += pull * (theirs + ours)."""
        if not ours[0].levels and not theirs[0].levels:
            return
        gap, own, total = self._vectors[stack]
        codec.decode(theirs[1], stack.shape, theirs[0], out=gap)
        codec.decode(ours[1], stack.shape, ours[0], out=own)
        reference.add_(torch.add(gap, own, out=total), alpha=pull)
        if reference.dtype == torch.float16:
            reference.clamp_(-_LARGEST_HALF, _LARGEST_HALF)
        if not share:
            return
        gap.sub_(own)
        views, (tiles, moves) = self._views[stack], self._tiles(stack)
        whole = {index: tile for index, tile in enumerate(tiles) if index not in moves}
        _add(whole, views, share)
        _add({index: tiles[index] for index in moves}, views, share * AT_ONCE)
        _add(moves, views, share * (1 - AT_ONCE))

    def _tiles(self, stack: Stack) -> tuple[list[Tensor], dict[int, Tensor]]:
        """Views of the weights, and of the pending moves of those that have any."""
        pending, tiles, moves = self._pending() or {}, [], {}
        for index, tile in enumerate(stack.tiles):
            tiles.append(tile.of(self._weights.tensor(tile.parameter)))
            if (move := pending.get(self._weights.parameters[tile.parameter])) is not None:
                moves[index] = tile.of(move)
        return tiles, moves


def _add(targets: Mapping[int, Tensor], views: list[Tensor], times: float) -> None:
    if targets:
        values = [views[index].to(target.device) for index, target in targets.items()]
        torch._foreach_add_(list(targets.values()), values, alpha=times)
