"""A model's parameters as stacks of matrices, and the stacks as parts that take turns on a link."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from looseknit.strategies.gossip.codec import BLOCK, Shape

_FEWEST_PARTS, _MOST_PARTS = 3, 32
_SHORT, _LONG = 1 << 15, 1 << 22  # numbers in a part: worth a message, and cheap to copy
_SMALLEST_SIDE, _SMALLEST_MATRIX = 4, 2048  # of a matrix whose factors are worth finding


class Tile(NamedTuple):
    """A parameter, or a piece of one that is too large."""

    parameter: int
    cuts: tuple[tuple[int, int, int], ...]
    """Arguments for `Tensor.narrow`."""
    shape: tuple[int, ...]

    def of(self, tensor: Tensor) -> Tensor:
        for cut in self.cuts:
            tensor = tensor.narrow(*cut)
        return tensor


@dataclass(eq=False)
class Stack:
    """Matrices of one shape, which are coded in one batch. Or else vectors, as one row."""

    tiles: list[Tile]
    shape: Shape

    @property
    def has_factors(self) -> bool:
        return self.shape.rows > 1


@dataclass(eq=False)
class Part:
    """What one message covers."""

    stacks: list[Stack]

    @functools.cached_property
    def length(self) -> int:
        return sum(stack.shape.length for stack in self.stacks)

    def shapes(self, codes: int) -> list[Shape]:
        """Of what each of so many codes covers: a stack each, or else all of them as one row."""
        whole = codes != len(self.stacks)
        return [Shape(1, 1, self.length)] if whole else [stack.shape for stack in self.stacks]

    def places(self, vector: Tensor) -> list[tuple[Tile, Tensor]]:
        """Where each tile lies in a vector of `length`."""
        places = []
        pieces = vector.split([stack.shape.length for stack in self.stacks])
        for stack, piece in zip(self.stacks, pieces, strict=True):
            rooms = itertools.accumulate(map(_room, stack.tiles), initial=0)
            for tile, start in zip(stack.tiles, rooms, strict=False):
                places.append((tile, piece[start:][: math.prod(tile.shape)].view(tile.shape)))
        return places


def divide(shapes: Sequence[torch.Size]) -> list[Part]:
    """It depends on the shapes alone, so every worker finds the same."""
    count = sum(shape.numel() for shape in shapes)
    longest = max(min(-(-count // _FEWEST_PARTS), max(_LONG, count // _MOST_PARTS)), _SHORT)
    kinds: dict[tuple[int, int] | None, list[Tile]] = {}
    for index, shape in enumerate(shapes):
        for tile in _cut(Tile(index, (), tuple(shape)), longest) if shape.numel() else ():
            kinds.setdefault(_as_matrix(tile.shape), []).append(tile)
    stacks = [stack for kind, tiles in kinds.items() for stack in _stack(tiles, kind, longest)]
    parts: list[list[Stack]] = [[] for _ in range(min(-(-count // longest), len(stacks)))]
    for stack in sorted(stacks, key=lambda stack: -stack.shape.length):
        min(parts, key=lambda part: Part(part).length).append(stack)
    return list(map(Part, parts))


def _cut(tile: Tile, longest: int) -> Iterator[Tile]:
    """Across the longest side, since factors cost least for a square."""
    if (pieces := -(-math.prod(tile.shape) // longest)) == 1:
        yield tile
        return
    side = max(tile.shape)
    dim, size = tile.shape.index(side), -(-side // (2 if pieces > _FEWEST_PARTS else pieces))
    for start in range(0, side, size):
        shape = (*tile.shape[:dim], min(size, side - start), *tile.shape[dim + 1 :])
        cuts = (*tile.cuts, (dim, start, shape[dim]))
        yield from _cut(Tile(tile.parameter, cuts, shape), longest)


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """The rows and columns of its most nearly square view."""
    views = [(math.prod(shape[:dim]), math.prod(shape[dim:])) for dim in range(len(shape) + 1)]
    best = max(views, key=min)
    return best if min(best) >= _SMALLEST_SIDE and math.prod(best) >= _SMALLEST_MATRIX else None


def _room(tile: Tile) -> int:
    """A vector shares no block with another, whose numbers may be far larger."""
    count = math.prod(tile.shape)
    return count if _as_matrix(tile.shape) else count + -count % BLOCK


def _stack(tiles: list[Tile], kind: tuple[int, int] | None, longest: int) -> Iterator[Stack]:
    groups: list[list[Tile]] = [[]]
    length = 0
    for tile in tiles:
        if length and length + _room(tile) > longest:
            groups.append([])
            length = 0
        groups[-1].append(tile)
        length += _room(tile)
    for group in groups:
        yield Stack(
            group, Shape(len(group), *kind) if kind else Shape(1, 1, sum(map(_room, group)))
        )
