"""Giving back the memory that a model's fragments passed through."""

import ctypes

from looseknit.replica.weights import Weights

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc's


def release_fragments(weights: Weights) -> None:
    """The heap would keep their room, in gaps too small for the tensors of a step."""
    if _trim and len(weights.fragments) > 1:
        _trim(0)
