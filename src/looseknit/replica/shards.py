"""Tensors that FSDP2 has sharded over the workers of a replica.

They are known by their attributes, as importing DTensor takes a second.
"""

import io
import math
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from looseknit.errors import UsageError
from looseknit.replica.fragments import local
from looseknit.replica.tensor_file import Stored


def is_sharded(tensor: object) -> bool:
    return not all(placement.is_replicate() for placement in getattr(tensor, "placements", ()))


def part_of(tensor: Any, index: int) -> tuple[int, int, int]:
    """For `narrow`: what that worker of its mesh holds. As from `chunk`, the last may be empty."""
    placement, *others = tensor.placements
    if others or type(placement).__name__ != "Shard":
        raise UsageError(
            f"A tensor is placed as {tensor.placements}. Within a replica, shard along one "
            "dimension, with fully_shard(model, mesh=looseknit.replica_mesh())."
        )
    length = tensor.shape[placement.dim]
    most = math.ceil(length / tensor.device_mesh.size())
    start = min(index * most, length)
    return placement.dim, start, min(most, length - start)


def stored_for(tensor: Any, stored: Stored) -> Stored:
    """This worker's part of a tensor that was stored whole; any other as it is."""
    if not is_sharded(tensor) or stored.shape[: tensor.dim()] == local(tensor).shape:
        return stored
    dim, start, length = part_of(tensor, tensor.device_mesh.get_local_rank())
    shape = torch.Size([*stored.shape[:dim], length, *stored.shape[dim + 1 :]])
    if dim == 0:
        skipped = start * math.prod(shape[1:]) * stored.dtype.itemsize
        return replace(stored, offset=stored.offset + skipped, shape=shape)
    part = stored.copy_to(torch.empty(stored.shape, dtype=stored.dtype)).narrow(dim, start, length)
    data = part.contiguous().view(torch.uint8).numpy().tobytes()
    return replace(stored, file=io.BytesIO(data), offset=0, shape=shape)


def sharded_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "_get_fsdp_state")]


def reshard(model: nn.Module) -> None:
    """After a forward pass alone, FSDP2 keeps the weights that it gathered, to use them again."""
    for module in sharded_modules(model):
        module.reshard()
