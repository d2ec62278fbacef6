"""The parts of a coded vector."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BLOCK = 256
BYTES_A_BIT = BLOCK // 8
SCALE_BYTES = 4
WIDTHS = range(1, 7)

STEPS = np.array([0, 1, 1.05, 0.63, 0.38, 0.22, 0.13], dtype=np.float32)
"""By width, the gap between levels in units of the block's root mean square.

Somewhat over the best for a normal distribution, because updates have heavier tails.
"""


class Coded(NamedTuple):
    """A block of width b has b rows of `codes`: row p holds bit p of each of its 256 codes."""

    widths: NDArray[np.uint8]
    scales: NDArray[np.float32]
    codes: NDArray[np.uint8]

    @classmethod
    def create(cls, body: NDArray[np.uint8], widths: NDArray[np.uint8]) -> "Coded":
        body[: _padded(len(widths))] = 0
        body[: len(widths)] = widths
        return cls.view(body, len(widths))

    @classmethod
    def view(cls, body: NDArray[np.uint8], blocks: int) -> "Coded":
        widths, start = body[:blocks], _padded(blocks)
        if len(widths) < blocks or len(body) != coded_bytes(widths):  # kernels check no bounds
            raise ValueError("A message's length does not match its widths.")
        end = start + SCALE_BYTES * int(np.count_nonzero(widths))
        return cls(widths, body[start:end].view(np.float32), body[end:].reshape(-1, BYTES_A_BIT))


def coded_bytes(widths: NDArray[np.uint8]) -> int:
    sent, bits = int(np.count_nonzero(widths)), int(widths.sum())
    return _padded(len(widths)) + SCALE_BYTES * sent + BYTES_A_BIT * bits


def largest_bytes(length: int, budget: int) -> int:
    return _padded(length // BLOCK) + budget


def _padded(count: int) -> int:
    return -(-count // SCALE_BYTES) * SCALE_BYTES
