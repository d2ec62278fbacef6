"""Tensors of any layout, taken a bounded run of numbers at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

LENGTH = 1 << 20
"""Numbers in a fragment. It fixes the order of sums, so every worker must have the same."""


def local(tensor: Tensor) -> Tensor:
    """What this worker holds of one that may be sharded."""
    return getattr(tensor, "_local_tensor", tensor)


def fragments_of(count: int) -> list[slice]:
    return [slice(start, min(start + LENGTH, count)) for start in range(0, count, LENGTH)]


def views_of(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """A few views that make up `tensor.flatten()[start:stop]`, where `flatten` might copy."""
    if start == stop:
        return
    if tensor.dim() == 1 or tensor.is_contiguous():
        yield tensor.view(-1)[start:stop]
        return
    width = math.prod(tensor.shape[1:])
    (first, head), (last, tail) = divmod(start, width), divmod(stop, width)
    if first == last:
        yield from views_of(tensor[first], head, tail)
        return
    if head:
        yield from views_of(tensor[first], head, width)
        first += 1
    if first < last:
        yield tensor[first:last]
    if tail:
        yield from views_of(tensor[last], 0, tail)


def pieces_of(tensor: Tensor) -> Iterator[Tensor]:
    """Views that make up all of `tensor` in row-major order, none longer than a fragment."""
    for fragment in fragments_of(tensor.numel()):
        yield from views_of(tensor, fragment.start, fragment.stop)


def bytes_of(tensor: Tensor) -> Iterator[memoryview]:
    """In row-major order. They may be the tensor's own memory, so use each before it changes."""
    for piece in pieces_of(local(tensor).detach()):
        plain = piece.cpu().resolve_conj().contiguous()
        # Not `view(-1)`: a piece of one number counts as contiguous whatever its stride.
        yield plain.as_strided([plain.numel()], [1]).view(torch.uint8).numpy().data


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Those of a copy that has no gaps, and the same order in memory."""
    return torch.empty_like(tensor, device="meta").stride()


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """The tensor itself, or if it is sparse its indices and its values."""
    if tensor.layout == torch.strided:
        return [local(tensor).detach()]
    entries = tensor.detach().to_sparse().coalesce()
    return [entries.indices(), entries.values()]
