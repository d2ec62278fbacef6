"""Scrambling 64-bit numbers: for hash tables, for owners, and for draws that need no state."""

from typing import Any

import numpy as np

from looseknit.fm.kernels.compiling import Array, inlined, kernel

GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@inlined
def mix(number: Any) -> Any:
    """SplitMix64's output for that state."""
    z = np.uint64(number) + GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@inlined
def uniform(stream: Any, number: int) -> float:
    """That draw of a stream, in [0, 1)."""
    return (mix(stream + GOLDEN * np.uint64(number)) >> np.uint64(11)) * 2.0**-53


@kernel
def fill_uniform(seed: Any, name: int, first: int, out: Array) -> None:
    """Draws from number `first` on, of the stream with that seed and name."""
    stream = mix(mix(seed) + np.uint64(name))
    for i in range(len(out)):
        out[i] = uniform(stream, first + i)
