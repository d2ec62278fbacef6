"""The arithmetic of a swap, a part at a time, in the room of three parts."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from looseknit.replica import Weights
from looseknit.replica.fragments import local
from looseknit.strategies.gossip.codec import Format
from looseknit.strategies.gossip.coder import Coder
from looseknit.strategies.gossip.momentum import AT_ONCE
from looseknit.strategies.gossip.offer import Offer
from looseknit.strategies.gossip.stacks import Part, Tile

Pending = Callable[[], Mapping[Tensor, Tensor] | None]
Pairs = list[tuple[Tensor, Tensor]]

# Both ends round a reference alike, and x - r holds what that left out, so half precision costs
# only a little noise. From this many weights on, the memory matters more.
_LARGE_MODEL = 1 << 24
_LARGEST_HALF = torch.finfo(torch.float16).max


class _Room(NamedTuple):
    vectors: Sequence[Tensor]
    places: list[tuple[Tile, Tensor]]
    """In the first vector."""
    padding: Tensor
    """The indices that lie in no place."""

    @classmethod
    def of(cls, part: Part, shared: Tensor) -> "_Room":
        vectors = shared[:, : part.length].unbind()
        places = part.places(vectors[0].fill_(1))
        torch._foreach_zero_([view for _, view in places])
        return cls(vectors, places, vectors[0].nonzero().view(-1))


class Workspace:
    """What is mixed, x, is the weights plus the moves that momentum has yet to make."""

    def __init__(self, weights: Weights, parts: list[Part], pending: Pending, seed: int) -> None:
        self._weights, self._pending, self.device = weights, pending, weights.device
        self.parts, self.length = parts, sum(part.length for part in parts)
        longest = max(part.length for part in self.parts)
        shared = torch.empty(3, longest, dtype=weights.dtype, device=self.device)
        self._rooms = {part: _Room.of(part, shared) for part in self.parts}
        self._coder = Coder(weights, seed)
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

    def references(self, zero: bool) -> dict[Part, Tensor]:
        """For a new link: the weights as they are, or else zeros. One block leaves no gaps."""
        large = self._weights.count >= _LARGE_MODEL
        dtype = torch.float16 if large else self._weights.dtype
        block = torch.zeros(self.length, dtype=dtype, device=self.device)
        references = dict(zip(self.parts, block.split([p.length for p in self.parts]), strict=True))
        for part, reference in () if zero else references.items():
            x = self._read(part, pending={})
            reference.copy_(x.clamp_(-_LARGEST_HALF, _LARGEST_HALF) if large else x)
        return references

    def encode(self, part: Part, reference: Tensor, formats: Sequence[Format]) -> Tensor:
        """The code of x - r."""
        x = self._read(part, self._pending() or {})
        reference = _widened(reference, self._rooms[part].vectors[1])
        if self._stream is None:
            return self._coder.encode(x.sub_(reference), part, formats)
        difference = x - reference  # a copy, since the room is used again while it is coded
        difference.record_stream(self._stream)
        with self.coding_stream():
            code = self._coder.encode(difference, part, formats)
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
        self, part: Part, reference: Tensor, ours: Offer, theirs: Offer, share: float, pull: float
    ) -> None:
        """x += share * (theirs - ours), and r += pull * (theirs + ours)."""
        gap, own, total = self._rooms[part].vectors
        self._coder.decode(theirs.code, part, theirs.formats, out=gap)
        self._coder.decode(ours.code, part, ours.formats, out=own)
        torch.add(gap, own, out=total)
        gap.sub_(own)
        moved = _widened(reference, own).add_(total, alpha=pull)
        if moved is not reference:
            reference.copy_(moved.clamp_(-_LARGEST_HALF, _LARGEST_HALF))
        if share:
            plain, held_back, moves = self._pairs(part, self._pending() or {})
            _add(plain, share)
            _add(held_back, share * AT_ONCE)
            _add(moves, share * (1 - AT_ONCE))

    def _read(self, part: Part, pending: Mapping[Tensor, Tensor]) -> Tensor:
        room, (plain, held_back, moves) = self._rooms[part], self._pairs(part, pending)
        tiles, views = zip(*plain, *held_back, strict=True)
        torch._foreach_copy_(views, tiles)
        _add([(view, move) for move, view in moves], 1)
        return room.vectors[0].index_fill_(0, room.padding, 0)

    def _pairs(self, part: Part, pending: Mapping[Tensor, Tensor]) -> tuple[Pairs, Pairs, Pairs]:
        """With their places: tiles that have no pending moves, those that have, and the moves."""
        plain, held_back, moves = [], [], []
        for tile, view in self._rooms[part].places:
            pair = tile.of(self._weights.tensor(tile.parameter)), view
            if (move := pending.get(self._weights.parameters[tile.parameter])) is None:
                plain.append(pair)
            else:
                held_back.append(pair)
                moves.append((tile.of(local(move)), view))
        return plain, held_back, moves


def _widened(reference: Tensor, room: Tensor) -> Tensor:
    """Arithmetic on mixed types would allocate such a copy each time, and fragment the heap."""
    return reference if reference.dtype == room.dtype else room.copy_(reference)


def _add(pairs: Pairs, times: float) -> None:
    """To the first of each pair, which may be on another device."""
    if pairs:
        values = [b if a.device == b.device else b.to(a.device) for a, b in pairs]
        torch._foreach_add_([a for a, _ in pairs], values, alpha=times)
