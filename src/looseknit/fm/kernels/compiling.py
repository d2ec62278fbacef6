"""How kernels are compiled.

Numba's cache watches only the file of a `kernel`, not those of what it calls. After editing an
`inlined` function or an intrinsic, delete the `__pycache__` folders under `fm/`.
"""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract"},  # the rest of fast math would assume that nothing is NaN
    "_nrt": False,  # counting references to arrays would take most of the time
    "no_cfunc_wrapper": True,
}

kernel = numba.njit(cache=True, **_OPTIONS)
"""For a function that Python calls."""

inlined = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
"""For a function that only kernels call."""


@inlined
def at(position: int) -> Any:
    """An index that is known not to be negative, which spares the test for it."""
    return np.uintp(position)
