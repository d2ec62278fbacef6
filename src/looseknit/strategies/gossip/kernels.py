"""Plain codes on a CPU, each in one pass. They are a few times as quick as tensor operations."""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from looseknit.compile_notice import announce_compiling
from looseknit.strategies.gossip.codec import BLOCK, GAPS, PER_BYTE, Format

announce_compiling()

Array = NDArray[Any]

# Reordering sums lets loops vectorise. The rest of fast math would assume that nothing is NaN.
_kernel = numba.njit(cache=True, error_model="numpy", fastmath={"reassoc", "contract"})


def encode(values: Tensor, form: Format, code: Tensor) -> None:
    gap = np.float32(GAPS.get(form.levels, 0))
    _encode(*_arrays(values, form, code), form.levels, gap)


def decode(code: Tensor, form: Format, out: Tensor) -> None:
    _decode(*_arrays(out, form, code), form.levels)


def _arrays(values: Tensor, form: Format, code: Tensor) -> tuple[Array, Array, Array]:
    blocks, raw = values.numpy().reshape(-1, BLOCK), code.numpy()
    packed = raw[2 * len(blocks) :].reshape(-1, BLOCK // PER_BYTE[form.levels])
    return blocks, raw[: 2 * len(blocks)].view(np.uint16), packed


@_kernel
def _encode(blocks: Array, scales: Array, packed: Array, levels: int, gap: np.float32) -> None:
    most, width = np.float32(levels // 2), packed.shape[1]
    rounded, sums = np.empty(BLOCK, np.float32), np.empty(width, np.float32)
    wide = np.empty(1, np.float32)
    for index in range(len(blocks)):
        block, sizes = blocks[index], blocks[index].view(np.int32)
        square, largest = np.float32(0), np.int32(0)
        for i in range(BLOCK):
            square += block[i] * block[i]
            largest = max(largest, np.int32(sizes[i] & 0x7FFFFFFF))  # it orders as the float does
        wide.view(np.int32)[0] = largest
        inverse = np.float32(1) / (
            gap * np.sqrt(square / np.float32(BLOCK)) if gap else wide[0] / most
        )
        if not (np.isfinite(inverse) and np.isfinite(square)):
            scales[index], packed[index] = 0, 0
            continue
        along, length = np.float32(0), np.float32(0)
        for i in range(BLOCK):
            rounded[i] = min(max(np.rint(block[i] * inverse), -most), most)
            along += rounded[i] * block[i]
            length += rounded[i] * rounded[i]
        wide[0] = along / length
        scales[index] = (wide.view(np.uint32)[0] + 0x8000) >> 16  # to bfloat16
        sums[:] = 0
        for digit in range(BLOCK // width - 1, -1, -1):
            digits = rounded[digit * width :]
            for i in range(width):
                sums[i] = sums[i] * np.float32(levels) + digits[i] + most
        for i in range(width):
            packed[index, i] = np.int32(sums[i])


@_kernel
def _decode(blocks: Array, scales: Array, packed: Array, levels: int) -> None:
    most, width = np.float32(levels // 2), packed.shape[1]
    base, inverse = np.float32(levels), np.float32(1 / levels)
    rest, wide = np.empty(width, np.float32), np.empty(1, np.uint32)
    for index in range(len(blocks)):
        wide[0] = np.uint32(scales[index]) << 16
        scale = wide.view(np.float32)[0]
        for i in range(width):
            rest[i] = packed[index, i]
        for digit in range(BLOCK // width):
            out = blocks[index, digit * width :]
            for i in range(width):
                higher = np.floor((rest[i] + np.float32(0.5)) * inverse)
                out[i] = (rest[i] - higher * base - most) * scale
                rest[i] = higher
