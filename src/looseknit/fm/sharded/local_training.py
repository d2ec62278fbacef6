"""A round of the stochastic solver. `kernels/rounds.py` has the rule by which changes merge."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.rounds import FeatureStates, merge, read_states, subtract, write_states
from looseknit.fm.kernels.updates import CELL, Parameters, Rule
from looseknit.fm.model import Model
from looseknit.fm.rows import ALL_ONES, Rows
from looseknit.fm.sharded.buffers import Buffers
from looseknit.fm.sharded.working_set import WorkingSet

_CARRIED = np.float32(0.5)
"""How much of its last change a worker adds to weights that lack that round.

With none, a round repeats the last one's correction, and frequent features swing for ever. With
all, the workers swing against each other. A half damps both.
"""
_WHOLE = np.float32(1)


@dataclass
class LocalTraining:
    """What a worker's consecutive rounds share."""

    model: Model
    rule: Rule
    batch_size: int
    descend: Callable[[Parameters, Rows, Array, Rule], float]
    scaled: bool
    """Whether any owner has scales."""
    last: tuple[WorkingSet, Parameters] | None = None
    """The last round's, with its change."""


class TrainingRound:
    def __init__(
        self, training: LocalTraining, own: WorkingSet, buffers: Buffers, share: float
    ) -> None:
        """This worker has that `share` of the round's rows."""
        self._training, self._model, self.own = training, training.model, own
        self._share, self._empty = np.float32(share), buffers.empty
        self.buffers = buffers
        rule, own_share = training.rule, self._share
        self._rule = rule._replace(
            lr=rule.lr / own_share, v_lr=rule.v_lr / own_share, l1=rule.l1 * own_share
        )

    def longest(self, features: int) -> int:
        return 1 + features * (3 + self._model.width)

    def serve(self, requests: list[Array]) -> list[Array]:
        self._requests, model = requests, self._model.parameters
        return [self._message(model, slots, self._scales(slots)) for slots in requests]

    def receive(self, weights: list[Array]) -> None:
        own, scaled = self.own, self._training.scaled
        parts = [self._read(m, len(s), scaled) for m, s in zip(weights, own.slots, strict=True)]
        rows = 1 + sum(len(states.factors) for states, _ in parts)
        self._copy = copy = self._model.blank()._replace(
            cells=self._empty(CELL, len(own.keys)),
            factors=self._empty(np.float32, rows, 2 * self._model.width),
            scales=np.concatenate([scales for _, scales in parts]),
        )
        copy.factors[0] = 0
        for (states, _), span in zip(parts, own.spans, strict=True):
            write_states(states, self._share, self._rule, copy._replace(cells=copy.cells[span]))
        room = self._empty(np.float32, self.longest(len(own.keys)))
        if self._training.last:
            last, change = self._training.last
            here, there = own.shared_with(last)
            linear, *_, rest = _sections(room, len(here), 0)
            _merge(_states(change, there, linear, rest), here, _CARRIED, self._rule, copy)
        self._start = copy._replace(
            intercept=copy.intercept.copy(),
            cells=self.buffers.copy_of(copy.cells),
            factors=self.buffers.copy_of(copy.factors),
        )

    def compute(self, half: int) -> float:
        """Returns the summed loss."""
        chosen, batch_size = self.own.chosen, self._training.batch_size
        middle = -(-len(chosen) // (2 * batch_size)) * batch_size
        order = chosen[middle:] if half else chosen[:middle]
        return self._training.descend(self._copy, self.own.rows, order, self._rule)

    def reply(self) -> list[Array]:
        subtract(self._copy, self._rule, change := self._start)
        self._training.last, numbers = (
            (self.own, change),
            np.arange(len(self.own.keys), dtype=np.uint32),
        )
        return [self._message(change, numbers[span], ALL_ONES) for span in self.own.spans]

    def merge(self, replies: list[Array]) -> None:
        for message, slots in zip(replies, self._requests, strict=True):
            change, _ = self._read(message, len(slots), scaled=False)
            _merge(change, slots, _WHOLE, self._training.rule, self._model.parameters)

    def _scales(self, slots: Array) -> Array:
        scales = self._model.parameters.scales
        return scales[slots] if len(scales) else np.ones(len(slots) * self._training.scaled, "f4")

    def _message(self, source: Parameters, slots: Array, scales: Array) -> Array:
        """The linear states, any scales, a bit for each that has factors, and those, unpadded."""
        message, dim, width = (
            self._empty(np.float32, self.longest(len(slots))),
            self._model.dim,
            self._model.width,
        )
        linear, scales_room, flags, rest = _sections(message, len(slots), len(scales))
        states = _states(source, slots, linear, rest)
        bits, count = np.packbits(states.has_factors), len(states.factors)
        scales_room[:], flags[: len(bits)] = scales, bits
        if dim < width:
            rest[: count * dim] = states.factors[:, :dim].ravel()
        return message[: len(message) - len(rest) + count * dim]

    def _read(self, message: Array, size: int, scaled: bool) -> tuple[FeatureStates, Array]:
        linear, scales, flags, rest = _sections(message, size, size * scaled)
        has_factors = np.unpackbits(flags, count=size).view(bool)
        count, dim, width = np.count_nonzero(has_factors), self._model.dim, self._model.width
        factors = rest[: count * dim].reshape(count, dim)
        if dim < width:
            factors = np.pad(factors, [(0, 0), (0, width - dim)])
        return FeatureStates(linear, has_factors, factors), scales


def _sections(message: Array, size: int, scales: int) -> tuple[Array, Array, Array, Array]:
    first, second, third = itertools.accumulate([1 + size, scales, -(-size // 32)])
    flags = message[second:third].view(np.uint8)
    return message[:first], message[first:second], flags, message[third:]


def _states(source: Parameters, slots: Array, linear: Array, room: Array) -> FeatureStates:
    size, width = len(slots), source.factors.shape[1] // 2
    states = FeatureStates(linear, np.empty(size, bool), room[: size * width].reshape(size, width))
    count = read_states(source, slots, states, np.empty(size, np.int32))
    return states._replace(factors=states.factors[:count])


def _merge(
    change: FeatureStates, slots: Array, share: np.float32, rule: Rule, model: Parameters
) -> None:
    merge(change, slots, share, rule, model, np.empty(len(slots), np.int32))
