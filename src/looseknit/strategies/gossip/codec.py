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
_GAPS = {3: 1.22, 5: 0.84}
_PER_BYTE = {3: 5, 5: 3, 15: 2, 255: 1}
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
        return _round_up(math.prod(self), BLOCK)


class Format(NamedTuple):
    levels: int
    """How many values a number can take: 3, 5, 15 or 255. With 0, nothing is sent."""
    rank: int = 0
    """Of the factors. With 0, the numbers themselves are sent."""

    @property
    def bits(self) -> float:
        """For each number that is sent."""
        return 8 / _PER_BYTE[self.levels]

    def size(self, shape: Shape) -> int:
        """In bytes."""
        if not self.levels:
            return 0
        scales, numbers = self._counts(shape)
        return scales * _SCALE.itemsize + _round_up(math.ceil(numbers * self.bits / 8), 2)

    def _counts(self, shape: Shape) -> tuple[int, int]:
        if not self.rank:
            return shape.length // BLOCK, shape.length
        directions = shape.matrices * self.rank
        return directions, directions * (shape.rows + shape.columns)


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
    return torch.cat([scales, _pack(numbers.view(-1), form.levels, form.size(shape) - len(scales))])


def decode(code: Tensor, shape: Shape, form: Format, out: Tensor) -> Tensor:
    if not form.levels:
        return out.zero_()
    scale_count, number_count = form._counts(shape)
    split = scale_count * _SCALE.itemsize
    scales = code[:split].view(_SCALE).to(out.dtype)
    table = _digits(form.levels, out.dtype, out.device)
    if not form.rank:
        torch.index_select(table, 0, code[split:].int(), out=out.view(-1, table.shape[1]))
        out.view(-1, BLOCK).mul_(scales[:, None])
        return out
    numbers = table.index_select(0, code[split:].int()).view(-1)[:number_count]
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
    if levels in _GAPS:
        length = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
        gap = length.mul_(_GAPS[levels] / rows.shape[-1] ** 0.5)
    else:
        gap = rows.abs().amax(-1, keepdim=True).div_(most)
    return rows.mul(gap.reciprocal_().nan_to_num_(0, 0, 0)).round_().clamp_(-most, most)


def _pack(numbers: Tensor, levels: int, size: int) -> Tensor:
    """Each byte holds a few numbers as its digits, in base `levels`."""
    per_byte = _PER_BYTE[levels]
    if missing := size * per_byte - len(numbers):
        numbers = torch.nn.functional.pad(numbers, (0, missing))
    packed = numbers.view(size, per_byte) @ _powers(levels, numbers.dtype, numbers.device)
    return packed.add_(levels**per_byte // 2).to(torch.uint8)


@functools.cache
def _powers(levels: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return (levels ** torch.arange(_PER_BYTE[levels], device=device)).to(dtype)


@functools.cache
def _digits(levels: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The numbers that each of the 256 bytes holds."""
    shifted = torch.arange(256, device=device)[:, None] // _powers(levels, torch.int64, device)
    return (shifted % levels - levels // 2).to(dtype)


def _round_up(count: int, unit: int) -> int:
    return count + -count % unit
