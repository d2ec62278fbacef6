"""Whole numbers that sites add up exactly and unweighted, by the messages of a round."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from looseknit.federated.layout import Layout

SUMMARY, SCORES = "summary", "scores"
"""The subjects of such rounds."""

_DIGITS, _BITS = 3, 20  # float32 holds a digit exactly, and the secure sum errs by far under 1


def tally_layout(size: int) -> Layout:
    """The digits are a buffer, which has the secure sum's wide range."""
    holder = nn.ParameterDict({"unused": torch.empty(1)})
    holder.register_buffer("digits", torch.empty(_DIGITS, size))
    return Layout(holder, private=False)


def as_update(numbers: NDArray[np.int64]) -> Tensor:
    """The last digit has the sign."""
    shifted = [numbers >> (_BITS * place) for place in range(_DIGITS)]
    digits = [digit % (1 << _BITS) for digit in shifted[:-1]] + shifted[-1:]
    return torch.from_numpy(np.concatenate([[0], *digits]).astype(np.float32))


def from_sum(total: Tensor) -> NDArray[np.int64]:
    digits = total[1:].round().long().view(_DIGITS, -1).numpy()
    return np.asarray(sum(digit << (_BITS * place) for place, digit in enumerate(digits)))
