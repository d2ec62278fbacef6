"""The optimizer's state for some features, or a change to it, as one array of float32.

It has the linear states, any scales, a bit for each feature that has factors, and those, unpadded.
"""

import itertools

import numpy as np

from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.lanes import padded
from looseknit.fm.kernels.rounds import FeatureStates, read_states
from looseknit.fm.kernels.updates import Parameters


def room_needed(features: int, dim: int) -> int:
    return 1 + features * (3 + padded(dim))


def encode(source: Parameters, slots: Array, scales: Array, dim: int, room: Array) -> Array:
    """Returns the part of `room` that it has filled."""
    size, width = len(slots), padded(dim)
    linear, scales_room, flags, rest = _sections(room, size, len(scales))
    states = FeatureStates(linear, np.empty(size, bool), rest[: size * width].reshape(size, width))
    count = read_states(source, slots, states, np.empty(size, np.int32))
    bits = np.packbits(states.has_factors)
    scales_room[:], flags[: len(bits)] = scales, bits
    if dim < width:
        rest[: count * dim] = states.factors[:count, :dim].ravel()
    return room[: len(room) - len(rest) + count * dim]


def decode(message: Array, size: int, dim: int, scaled: bool) -> tuple[FeatureStates, Array]:
    """The states of so many features, and their scales."""
    linear, scales, flags, rest = _sections(message, size, size * scaled)
    has_factors = np.unpackbits(flags, count=size).view(bool)
    count = np.count_nonzero(has_factors)
    factors = rest[: count * dim].reshape(count, dim)
    if padding := padded(dim) - dim:
        factors = np.pad(factors, [(0, 0), (0, padding)])
    return FeatureStates(linear, has_factors, factors), scales


def _sections(message: Array, size: int, scales: int) -> tuple[Array, Array, Array, Array]:
    first, second, third = itertools.accumulate([1 + size, scales, -(-size // 32)])
    flags = message[second:third].view(np.uint8)
    return message[:first], message[first:second], flags, message[third:]
