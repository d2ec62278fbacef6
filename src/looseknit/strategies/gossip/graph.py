"""Who gossips with whom: a few rings, each of which orders the workers differently.

A worker's place on a ring depends on its id alone. So one that leaves opens at most one link on
each ring, one that comes opens two, and all other links stay as they are.
"""

import functools
import math
from collections.abc import Sequence

# A step of one id goes so far round each ring. Roots of primes keep the rings unlike each other.
_STRIDES = (2.0**-32, (math.sqrt(5) - 1) / 2, *map(math.sqrt, (2, 3, 7, 11, 13, 17)))


def neighbours(worker: int, workers: Sequence[int], most: int) -> list[int]:
    """One ring if the `most` workers so far were up to 4, two for 16, three for 64."""
    found = set()
    for stride in _STRIDES[: ((most - 1).bit_length() + 1) // 2]:
        ring = sorted(workers, key=functools.partial(_place, stride))
        index = ring.index(worker)
        found |= {ring[index - 1], ring[(index + 1) % len(ring)]}
    return sorted(found - {worker})


def _place(stride: float, worker: int) -> float:
    return worker * stride % 1
