"""Compiling and caching kernels. What one calls must be in its own file, or in this folder."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numpy.typing import NDArray

from looseknit.compile_notice import announce_compiling

announce_compiling()

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract"},  # the rest of fast math would assume that nothing is NaN
    "_nrt": False,  # counting references to arrays would take most of the time
    "no_cfunc_wrapper": True,
}


class _Cache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        # Numba watches the kernel's own file, and not those of what it calls.
        index = self._cache_file
        index._source_stamp = index._source_stamp, _checksum_of_this_folder()

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own first imports its whole compiler and SciPy, which takes a third of a second.
        return self._load_overload(signature, context)


def kernel(function: Function) -> Function:
    """For a function that Python calls."""
    compiled = numba.njit(**_OPTIONS)(function)
    compiled._cache = _Cache(function)
    return compiled


inlined = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
"""For a function that only kernels call."""


@inlined
def at(position: int) -> Any:
    """An index that is known not to be negative, which spares the test for it."""
    return np.uintp(position)


@inlined
def one_or(array: Array, position: int) -> Any:
    """An element of values or weights, which are empty if all are 1."""
    return array[at(position)] if len(array) else np.float32(1)


@functools.cache
def _checksum_of_this_folder() -> int:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return zlib.crc32(b"".join(source.read_bytes() for source in sources))
