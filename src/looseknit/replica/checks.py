"""Questions about every number in some tensors, answered with no copy of them."""

import zlib
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from looseknit.replica.fragments import as_real, bytes_of


def checksum(tensors: Iterable[Tensor]) -> int:
    crc = 0
    for tensor in tensors:
        for data in bytes_of(tensor):
            crc = zlib.crc32(data, crc)
    return crc


def has_nan(tensors: Iterable[Tensor]) -> bool:
    """Infinities are allowed: masks and running minima hold them."""
    numbers = (as_real(t.detach()._values() if t.is_sparse else t.detach()) for t in tensors)
    # `max` passes a NaN on, and needs no mask as `isnan` does. It has no kernel for 8-bit floats.
    floats = (t for t in numbers if t.is_floating_point() and t.numel())
    return any((t.max() if t.itemsize > 1 else t).isnan().any() for t in floats)


def all_finite(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """One truth value on the first tensor's device, from sums taken in `dtype`."""
    device = tensors[0].device
    if device.type == "cuda":
        sums = torch._foreach_norm(list(tensors), 1, dtype=dtype)
    else:  # no fused kernel here, and a norm takes several times as long as a sum
        sums = tuple(tensor.sum(dtype=dtype) for tensor in tensors)
    return torch.stack([each.to(device) for each in sums]).sum().isfinite()
