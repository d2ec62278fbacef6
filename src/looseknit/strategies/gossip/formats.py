"""How often to swap each part of a model, and in what format, for the bits that a link allows."""

import functools
from collections.abc import Sequence

from looseknit.strategies.gossip.codec import NOTHING, PER_BYTE, Format, Shape
from looseknit.strategies.gossip.stacks import Part, Stack

FINEST = Format(255)
_PLAIN = (Format(3), Format(5), Format(15))
_FACTOR_LEVELS = 5
_ANY_BLOCK = Shape(1, 1, 1)

# In steps. Numbers that are sent plainly cost least to code, and are as good up to this period.
_PLAIN_PERIOD = 4.0
_FACTORS_PERIOD = 3.0
_VECTORS_SHARE = 0.3  # of a link, at the most


@functools.cache
def plain_bits(form: Format) -> float:
    return 8 * form.size(_ANY_BLOCK) / _ANY_BLOCK.length


MOST_BITS = plain_bits(_PLAIN[-1])


class Formats:
    def __init__(self, parts: Sequence[Part]) -> None:
        stacks = [stack for part in parts for stack in part.stacks]
        vectors = sum(stack.shape.length for stack in stacks if not stack.has_factors)
        self._vectors = vectors / sum(stack.shape.length for stack in stacks)
        self._owed = dict.fromkeys(stacks, 0.5)
        """Fractions of a rank add up from one message to the next."""

    def period(self, bits: float, shortest: float) -> float:
        """Steps between two swaps of a part, at so many bits for each weight and step."""
        plain = plain_bits(_PLAIN[0]) / bits
        if plain <= max(_PLAIN_PERIOD, shortest):
            return max(plain, shortest)
        factors = min(max(_FACTORS_PERIOD, shortest), _PLAIN_PERIOD)
        return min(max(factors, plain * self._vectors / _VECTORS_SHARE), plain)

    def choose(self, part: Part, bits: float) -> list[Format]:
        """For a swap of so many bits for each weight: one for the part, or one for each stack."""
        if fitting := [form for form in _PLAIN if plain_bits(form) <= 1.001 * bits]:
            return fitting[-1:]
        return [self._factors(s, bits) if s.has_factors else _PLAIN[0] for s in part.stacks]

    def _factors(self, stack: Stack, bits: float) -> Format:
        bits = max(bits - self._vectors * plain_bits(_PLAIN[0]), 0) / (1 - self._vectors)
        _, rows, columns = stack.shape
        ranks = bits * rows * columns / ((rows + columns) * 8 / PER_BYTE[_FACTOR_LEVELS])
        rank, self._owed[stack] = divmod(self._owed[stack] + ranks, 1)
        return Format(_FACTOR_LEVELS, int(rank)) if rank else NOTHING
