"""Which blocks get how many bits: those that remove the most squared error for each byte."""

import numba
import numpy as np
from numpy.typing import NDArray

from looseknit.strategies.codec.layout import BYTES_A_BIT, SCALE_BYTES, WIDTHS

# The part of a normal block's squared error that is left at no bits, then at each width.
_ERRORS = np.array([1, 0.363, 0.118, 0.038, 0.012, 0.004, 0.0013])
_WIDTHS = np.array(WIDTHS, dtype=np.uint8)
_COSTS = np.diff([0, *(SCALE_BYTES + BYTES_A_BIT * width for width in WIDTHS)])
_GAINS = np.sqrt(-np.diff(_ERRORS) / _COSTS).astype(np.float32)
_BIN_SHIFT = 19  # the top bits of a float32 sort it, 16 bins to the octave
_BINS = 1 << (31 - _BIN_SHIFT)


@numba.njit(cache=True, nogil=True)
def allocate_widths(spreads: NDArray[np.float32], budget: int) -> NDArray[np.uint8]:
    """Greedy, in linear time. A block that is zero or not finite gets no bits."""
    bins = np.zeros((len(_WIDTHS), len(spreads)), np.float32)
    for level in range(len(_WIDTHS)):
        for block in range(len(spreads)):
            if spreads[block] < np.inf:
                bins[level, block] = spreads[block] * _GAINS[level]
    ranks = bins.view(np.int32)
    wanted = np.zeros(_BINS, np.int64)
    for level in range(len(_WIDTHS)):
        for block in range(len(spreads)):
            ranks[level, block] >>= _BIN_SHIFT
            wanted[ranks[level, block]] += _COSTS[level]

    # Every widening above the cut is paid for, and those at the cut share what is left.
    cut = _BINS - 1
    while cut > 0 and wanted[cut] <= budget:
        budget -= wanted[cut]
        cut -= 1
    widths = np.zeros(len(spreads), np.uint8)
    for level in range(len(_WIDTHS)):
        for block in range(len(spreads)):
            if ranks[level, block] > cut:
                widths[block] = _WIDTHS[level]
            elif ranks[level, block] == cut > 0 and _COSTS[level] <= budget:
                budget -= _COSTS[level]
                widths[block] = _WIDTHS[level]
    return widths
