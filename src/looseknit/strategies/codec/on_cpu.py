"""The codec as fused Numba kernels: each makes one pass over the weights."""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from looseknit.compile_notice import announce_compiling
from looseknit.strategies.codec.layout import BLOCK, STEPS, Coded
from looseknit.strategies.codec.words import WORD, add_signs, signs

announce_compiling()

Array = NDArray[Any]

_WORDS = BLOCK // WORD

# Reordering sums lets loops vectorise. The rest of fast math would assume that nothing is NaN.
_OPTIONS: dict[str, Any] = {"cache": True, "nogil": True, "error_model": "numpy"}
_REORDERED = _OPTIONS | {"fastmath": {"reassoc", "contract"}}


def spreads(x: Tensor, reference: Tensor) -> Array:
    """The root mean square of each block of the difference."""
    return _spreads(_blocks(x), _blocks(reference))


def quantize(x: Tensor, reference: Tensor, spreads: Array, out: Coded) -> None:
    _quantize(_blocks(x), _blocks(reference), spreads, *_arrays(out))


def mix(x: Tensor, reference: Tensor, ours: Coded, theirs: Coded, share: float) -> None:
    _mix(_blocks(x), _blocks(reference), _arrays(ours), _arrays(theirs), np.float32(share))


def _blocks(vector: Tensor) -> Array:
    return vector.numpy().reshape(-1, BLOCK)


def _arrays(coded: Coded) -> tuple[Array, ...]:
    return coded.widths, coded.scales, coded.codes.view(np.uint32)


@numba.njit(**_REORDERED)
def _spreads(x: Array, reference: Array) -> Array:
    out = np.empty(len(x), np.float32)
    for block in range(len(x)):
        total = np.float32(0)
        for i in range(BLOCK):
            difference = np.float32(x[block, i] - reference[block, i])
            total += difference * difference
        out[block] = np.sqrt(total / np.float32(BLOCK))
    return out


@numba.njit(**_REORDERED)
def _quantize(
    x: Array, reference: Array, spreads: Array, widths: Array, scales: Array, codes: Array
) -> None:
    wanted, left = np.empty(BLOCK, np.float32), np.empty(BLOCK, np.float32)
    sent = row = np.int64(0)
    for block in range(len(x)):
        width = np.int64(widths[block])
        if width == 0:
            continue
        unit = STEPS[width] * spreads[block]
        per_unit = np.float32(1) / unit
        for i in range(BLOCK):
            wanted[i] = left[i] = np.float32(x[block, i] - reference[block, i]) * per_unit
        for plane in range(width - 1, -1, -1):  # each bit halves the range of what is left
            for word in range(_WORDS):
                codes[row + plane, word] = bits = signs(left, word)
                add_signs(left, word, bits, np.float32(-0.5) * np.float32(1 << plane))
        overlap = length = np.float32(0)
        for i in range(BLOCK):
            level = wanted[i] - left[i]
            overlap += wanted[i] * level
            length += level * level
        scales[sent] = unit * overlap / length
        sent, row = sent + 1, row + width


@numba.njit(**_OPTIONS)
def _mix(x: Array, reference: Array, ours: Any, theirs: Any, share: np.float32) -> None:
    our_widths, our_scales, our_codes = ours
    their_widths, their_scales, their_codes = theirs
    our_values, their_values = np.zeros(BLOCK, np.float32), np.zeros(BLOCK, np.float32)
    our_sent = our_row = their_sent = their_row = np.int64(0)
    for block in range(len(x)):
        our_width, their_width = np.int64(our_widths[block]), np.int64(their_widths[block])
        if our_width:
            _decode(our_codes, our_row, our_width, our_scales[our_sent], our_values)
            our_sent, our_row = our_sent + 1, our_row + our_width
        if their_width:
            _decode(their_codes, their_row, their_width, their_scales[their_sent], their_values)
            their_sent, their_row = their_sent + 1, their_row + their_width
        if our_width or their_width:
            for i in range(BLOCK):
                x[block, i] += share * (their_values[i] - our_values[i])
                reference[block, i] += np.float32(0.5) * (their_values[i] + our_values[i])
                our_values[i] = their_values[i] = 0


@numba.njit(inline="always", **_OPTIONS)
def _decode(codes: Array, row: int, width: int, scale: np.float32, values: Array) -> None:
    """Add one block to `values`: bit p of a code stands for +-scale * 2^(p - 1)."""
    for plane in range(width):
        half = scale * np.float32(0.5) * np.float32(1 << plane)
        for word in range(_WORDS):
            add_signs(values, word, codes[row + plane, word], half)
