"""Questions about every number in some tensors, answered with no copy of them."""

import math
import zlib
from collections.abc import Iterable, Iterator

from torch import Tensor

from looseknit.replica.fragments import as_real, bytes_of, dense_parts


def checksum(tensors: Iterable[Tensor]) -> int:
    crc = 0
    for tensor in tensors:
        for data in bytes_of(tensor):
            crc = zlib.crc32(data, crc)
    return crc


def has_nan(tensors: Iterable[Tensor]) -> bool:
    return any(map(math.isnan, _extremes(tensors)))


def all_finite(tensors: Iterable[Tensor]) -> bool:
    return all(map(math.isfinite, _extremes(tensors)))


def _extremes(tensors: Iterable[Tensor]) -> Iterator[float]:
    """They pass a NaN on, and need no mask as `isnan` does. 8-bit floats have no such kernels."""
    for tensor in tensors:
        numbers = as_real(dense_parts(tensor)[-1])
        if numbers.is_floating_point() and numbers.numel():
            numbers = numbers if numbers.itemsize > 1 else numbers.half()
            yield from (float(numbers.amin()), float(numbers.amax()))
