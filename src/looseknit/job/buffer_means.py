"""One value for each buffer on which workers differ: their mean, or where there is none, one's own.

Integers, directions, sparse tensors and tensors of different shapes have none.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from looseknit.cluster.collectives import all_sum
from looseknit.cluster.group import Group
from looseknit.replica import Replica
from looseknit.replica.buffers import Tensors
from looseknit.replica.checks import checksum
from looseknit.replica.fragments import dense_parts

_LOOKED_AT, _LARGE = 8, 1 << 14


class _Summary(NamedTuple):
    parts: list[Any]
    """The dtype and the shape of each."""
    sparse_shape: list[int] | None
    has_mean: bool
    checksum: int


def mean_buffers(replica: Replica, group: Group, weight: float) -> Tensors:
    """Every member calls it. If one is lost meanwhile, the others begin again."""
    if group.alone:
        return {}
    buffers, weight = replica.buffers.current(), weight * replica.has_sound_buffers()
    own = [weight, {name: _summary(buffer) for name, buffer in buffers.items()}]
    while True:
        said = group.barrier(own)
        members, weights = group.members, {w: weight for w, (weight, _) in said.items() if weight}
        summaries: dict[str, dict[int, _Summary]] = defaultdict(dict)
        for worker, (_, theirs) in said.items():
            for name, summary in theirs.items():
                summaries[name][worker] = _Summary(*summary)
        plans = {
            name: _plan(each, weights, group.id, is_on_all=len(each) == len(said))
            for name, each in summaries.items()
            if each.keys() & weights and [*each.values()] != [each.get(members[0])] * len(said)
        }
        combined = _combine(group, buffers, plans) if plans else {}
        if group.members == members:
            return combined


def _plan(
    summaries: Mapping[int, _Summary], weights: Mapping[int, float], own: int, is_on_all: bool
) -> tuple[_Summary, float]:
    """What the result is like, and this worker's share of it."""
    first = next(worker for worker in weights if worker in summaries)
    like, others = summaries[first], summaries.values()
    if is_on_all and any(s.has_mean for s in others) and all(s[:2] == like[:2] for s in others):
        return like, weights.get(own, 0) / sum(weights.values())
    return like, int(own == first)


def _combine(
    group: Group, buffers: Tensors, plans: Mapping[str, tuple[_Summary, float]]
) -> Tensors:
    places: dict[torch.dtype, list[tuple[str, int, torch.Size]]] = defaultdict(list)
    for name, (like, _) in plans.items():
        for index, (dtype, shape) in enumerate(like.parts):
            places[_wide(getattr(torch, dtype), math.prod(shape))].append(
                (name, index, torch.Size(shape))
            )

    def piece(dtype: torch.dtype, name: str, index: int, shape: torch.Size) -> Tensor:
        if not (share := plans[name][1]):
            return torch.zeros(shape.numel(), dtype=dtype)
        return dense_parts(buffers[name])[index].flatten().to("cpu", dtype) * share

    def contribute() -> list[Tensor]:
        return [torch.cat([piece(dtype, *p) for p in alike]) for dtype, alike in places.items()]

    parts: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for alike, vector in zip(places.values(), all_sum(group, contribute), strict=True):
        pieces = vector.split([shape.numel() for *_, shape in alike])
        for (name, index, shape), values in zip(alike, pieces, strict=True):
            dtype = getattr(torch, plans[name][0].parts[index][0])
            parts[name][index] = values.view(shape).to(dtype)
    return {name: _whole(parts[name], like) for name, (like, _) in plans.items()}


def _whole(parts: Mapping[int, Tensor], like: _Summary) -> Tensor:
    if like.sparse_shape is None:
        return parts[0]
    return torch.sparse_coo_tensor(parts[0], parts[1], like.sparse_shape, check_invariants=True)


def _summary(buffer: Tensor) -> _Summary:
    parts, is_dense = dense_parts(buffer), buffer.layout == torch.strided
    is_number = _wide(buffer.dtype) != torch.int64
    return _Summary(
        [[str(part.dtype).removeprefix("torch."), list(part.shape)] for part in parts],
        None if is_dense else list(buffer.shape),
        is_dense and is_number and not is_direction(parts[0]),
        checksum(parts),
    )


def is_direction(tensor: Tensor) -> bool:
    """Or a table of them, as spectral norm and queues of features keep. Their signs are chance."""
    tolerance = max(4 * torch.finfo(tensor.dtype).eps, 1e-4)
    dims = (dim for dim in (0, -1) if tensor.numel() > 1 and tensor.shape[dim] > 1)
    return any(bool(((_first_lengths(tensor, dim) - 1).abs() < tolerance).all()) for dim in dims)


def _first_lengths(tensor: Tensor, dim: int) -> Tensor:
    vectors = torch.atleast_2d(tensor.movedim(dim, -1))
    first = vectors[(0,) * (vectors.dim() - 2)][:_LOOKED_AT]
    return torch.linalg.vector_norm(first if first.itemsize > 1 else first.half(), dim=1)


def _wide(dtype: torch.dtype, count: int = 0) -> torch.dtype:
    """To add in. A large tensor, such as a teacher's, would take twice the memory and the link."""
    if count > _LARGE and dtype.is_floating_point and dtype.itemsize <= 4:
        return torch.float32
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else torch.int64
