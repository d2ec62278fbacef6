"""The codec as fused Numba kernels: each makes one pass over the weights."""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from looseknit.strategies.codec.layout import BLOCK, STEPS, Coded

Array = NDArray[Any]

# Loops over a word take their length from an array: LLVM would unroll a constant 32 into scalar
# code, at twice the time.
_WORD = 32
_WORDS = BLOCK // _WORD
_BITS = np.uint32(1) << np.arange(_WORD, dtype=np.uint32)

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
    levels = np.empty(x.shape[1], np.uint32)
    words = levels.reshape(_WORDS, -1)
    sent = row = np.int64(0)
    for block in range(len(x)):
        width = np.int64(widths[block])
        if width == 0:
            continue
        top = np.float32((1 << width) - 1)
        centre, middle = top / np.float32(2), np.float32(1 << (width - 1))
        per_unit = np.float32(1) / (STEPS[width] * spreads[block])
        overlap = length = np.float32(0)
        for i in range(BLOCK):
            difference = np.float32(x[block, i] - reference[block, i])
            level = min(max(np.floor(difference * per_unit) + middle, np.float32(0)), top)
            levels[i] = np.int32(level)
            overlap += difference * (level - centre)
            length += (level - centre) * (level - centre)
        scales[sent] = overlap / length
        for plane in range(width):
            mask = np.uint32(1 << plane)
            for word in range(_WORDS):
                bits = np.uint32(0)
                for i in range(words.shape[1]):
                    bits |= _BITS[i] if words[word, i] & mask else np.uint32(0)
                codes[row + plane, word] = bits
        sent, row = sent + 1, row + width


@numba.njit(**_OPTIONS)
def _mix(x: Array, reference: Array, ours: Any, theirs: Any, share: np.float32) -> None:
    our_widths, our_scales, our_codes = ours
    their_widths, their_scales, their_codes = theirs
    our_values, their_values = np.zeros(x.shape[1], np.float32), np.zeros(x.shape[1], np.float32)
    our_words, their_words = our_values.reshape(_WORDS, -1), their_values.reshape(_WORDS, -1)
    our_sent = our_row = their_sent = their_row = np.int64(0)
    for block in range(len(x)):
        our_width, their_width = np.int64(our_widths[block]), np.int64(their_widths[block])
        if our_width:
            _decode(our_codes, our_row, our_width, our_scales[our_sent], our_words)
            our_sent, our_row = our_sent + 1, our_row + our_width
        if their_width:
            _decode(their_codes, their_row, their_width, their_scales[their_sent], their_words)
            their_sent, their_row = their_sent + 1, their_row + their_width
        if our_width or their_width:
            for i in range(BLOCK):
                x[block, i] += share * (their_values[i] - our_values[i])
                reference[block, i] += np.float32(0.5) * (their_values[i] + our_values[i])
                our_values[i] = their_values[i] = 0


@numba.njit(**_OPTIONS)
def _decode(codes: Array, row: int, width: int, scale: np.float32, words: Array) -> None:
    """Add one block to `words`: bit p of a code stands for +-scale * 2^(p - 1)."""
    for plane in range(width):
        half = scale * np.float32(0.5) * np.float32(1 << plane)
        for word in range(_WORDS):
            bits = codes[row + plane, word]
            for i in range(words.shape[1]):
                words[word, i] += half if bits & _BITS[i] else -half
