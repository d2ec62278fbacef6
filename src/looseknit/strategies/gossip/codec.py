"""Matrices in a few bits a number: as thin factors, or number by number.

It is all tensor operations whose sizes are known in advance, so a GPU is never waited for.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 120
"""Numbers that share a scale where there are no factors. In any format, they fill whole bytes."""

# The gap between levels, over the root mean square, that loses least of a normal variable. Finer
# formats span the largest number instead. An odd count of levels keeps zero as zero.
GAPS = {3: 1.22, 5: 0.84}
PER_BYTE = {3: 5, 5: 3, 15: 2, 255: 1}
_SCALE = torch.bfloat16
_POWER_ITERATIONS = 2
_RIDGE = 0.1  # two rounded directions may be the same


class Shape(NamedTuple):
    """Of a stack of matrices. They lie end to end in a vector, which zeros pad to whole blocks."""

    matrices: int
    rows: int
    columns: int

    @property
    def length(self) -> int:
        return -(-math.prod(self) // BLOCK) * BLOCK


class Format(NamedTuple):
    levels: int
    """How many values a number can take: 3, 5, 15 or 255. With 0, nothing is sent."""
    rank: int = 0
    """Of the factors. With 0, the numbers themselves are sent."""

    def size(self, shape: Shape) -> int:
        """In bytes: the scales, then the numbers."""
        if not self.levels:
            return 0
        scales, blocks = _counts(shape, self.rank)
        return scales * _SCALE.itemsize + blocks * BLOCK // PER_BYTE[self.levels]


NOTHING = Format(0)


def encode(values: Tensor, shape: Shape, form: Format, generator: torch.Generator) -> Tensor:
    """`form.size(shape)` bytes. Whatever is not finite is coded as zero."""
    if form.rank:
        matrices = _wide(values, shape)
        short = _round(_main_directions(matrices, form.rank, generator), form.levels)
        # Fitted to the rounded factor, the long one makes up for much of its error.
        gram = short @ short.mT
        gram.diagonal(dim1=1, dim2=2).add_(_RIDGE)
        exact = torch.linalg.inv_ex(gram).inverse @ short @ matrices
        rounded = _round(exact, form.levels)
        numbers = torch.cat([short, rounded], -1)
    else:
        exact = values.view(-1, BLOCK)
        numbers = rounded = _round(exact, form.levels)
    scales = torch.linalg.vecdot(exact, rounded) / torch.linalg.vector_norm(rounded, dim=-1) ** 2
    scales = scales.to(_SCALE).nan_to_num_(0, 0, 0).view(-1).view(torch.uint8)
    return torch.cat([scales, _pack(numbers.view(-1), form.levels)])


def decode(code: Tensor, shape: Shape, form: Format, out: Tensor) -> Tensor:
    if not form.levels:
        return out.zero_()
    split = _counts(shape, form.rank)[0] * _SCALE.itemsize
    scales, blocks = code[:split].view(_SCALE).to(out.dtype), _unpack(code[split:], form, out.dtype)
    if not form.rank:
        torch.mul(blocks, scales[:, None, None], out=out.view(blocks.shape))
        return out
    numbers = blocks.reshape(-1)[: len(scales) * (shape.rows + shape.columns)]
    short, long = numbers.view(shape.matrices, form.rank, -1).split(sorted(shape[1:]), -1)
    short = short * scales.view(shape.matrices, -1, 1)
    left, right = (short, long) if shape.rows <= shape.columns else (long, short)
    torch.bmm(left.mT, right, out=out[: math.prod(shape)].view(shape))
    out[math.prod(shape) :] = 0
    return out


def _wide(values: Tensor, shape: Shape) -> Tensor:
    matrices = values[: math.prod(shape)].view(shape)
    return matrices if shape.rows <= shape.columns else matrices.mT


def _main_directions(matrices: Tensor, rank: int, generator: torch.Generator) -> Tensor:
    """Orthonormal rows that roughly span the largest left singular vectors."""
    rows = matrices.new_empty(len(matrices), rank, matrices.shape[1])
    rows.uniform_(-1, 1, generator=generator)
    for _ in range(_POWER_ITERATIONS):
        rows = rows @ matrices @ matrices.mT
    directions: Tensor = torch.linalg.qr(rows.mT).Q.mT
    return directions


def _round(rows: Tensor, levels: int) -> Tensor:
    """Whole numbers from -(levels // 2) to levels // 2, in proportion to each row's."""
    most = levels // 2
    if levels in GAPS:
        length = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
        gap = length.mul_(GAPS[levels] / rows.shape[-1] ** 0.5)
    else:
        gap = rows.abs().amax(-1, keepdim=True).div_(most)
    return rows.mul(gap.reciprocal_().nan_to_num_(0, 0, 0)).round_().clamp_(-most, most)


def _pack(numbers: Tensor, levels: int) -> Tensor:
    """A block is cut into equal runs. Byte i has number i of each as a digit, in base `levels`."""
    if missing := -len(numbers) % BLOCK:
        numbers = torch.nn.functional.pad(numbers, (0, missing))
    runs = numbers.view(len(numbers) // BLOCK, PER_BYTE[levels], -1)
    packed = (runs * _powers(levels, numbers.dtype, numbers.device)[:, None]).sum(1)
    return packed.add_(levels ** PER_BYTE[levels] // 2).to(torch.uint8).view(-1)


def _unpack(packed: Tensor, form: Format, dtype: torch.dtype) -> Tensor:
    """By block, run and place in the run."""
    table = _digits(form.levels, dtype, packed.device)
    return table.index_select(0, packed.int()).view(-1, BLOCK // table.shape[1], table.shape[1]).mT


def _counts(shape: Shape, rank: int) -> tuple[int, int]:
    """Of scales, and of blocks of numbers."""
    if not rank:
        return shape.length // BLOCK, shape.length // BLOCK
    directions = shape.matrices * rank
    return directions, -(-directions * (shape.rows + shape.columns) // BLOCK)


@functools.cache
def _powers(levels: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return (levels ** torch.arange(PER_BYTE[levels], device=device)).to(dtype)


@functools.cache
def _digits(levels: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The numbers that each of the 256 bytes holds."""
    shifted = torch.arange(256, device=device)[:, None] // _powers(levels, torch.int64, device)
    return (shifted % levels - levels // 2).to(dtype)
