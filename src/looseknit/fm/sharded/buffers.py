"""Memory that rounds use again. Fresh pages would cost more than all that is done with them."""

import math
from typing import Any

import numpy as np

from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.lanes import aligned


class RoundBuffers:
    """Each round asks for arrays in the same order, and gets the memory that the last one got."""

    def __init__(self) -> None:
        self._memory: dict[int, Array] = {}
        self._taken = 0

    def rewound(self) -> "RoundBuffers":
        self._taken = 0
        return self

    def empty(self, kind: Any, *shape: int) -> Array:
        size, memory = math.prod(shape) * np.dtype(kind).itemsize, self._memory.get(self._taken)
        if memory is None or len(memory) < size:
            memory = self._memory[self._taken] = aligned(1, 1 + size // 3, np.empty)[0].view("u1")
        self._taken += 1
        return memory[:size].view(kind).reshape(shape)

    def copy_of(self, array: Array) -> Array:
        copy = self.empty(np.uint8, array.nbytes)  # as bytes, records are copied far sooner
        copy[:] = array.reshape(-1).view(np.uint8)
        return copy.view(array.dtype).reshape(array.shape)
