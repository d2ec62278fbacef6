"""A round of the stochastic solver. `kernels/rounds.py` has the rule by which changes merge."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.lanes import aligned
from looseknit.fm.kernels.rounds import FeatureStates, merge, read_states, subtract, write_states
from looseknit.fm.kernels.updates import CELL, Parameters, Rule
from looseknit.fm.model import Model
from looseknit.fm.rows import ALL_ONES, Rows
from looseknit.fm.sharded.requests import ask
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
    workers: int
    rule: Rule
    batch_size: int
    descend: Callable[[Parameters, Rows, Array, Rule], float]
    scaled: bool
    """Whether any owner has scales."""
    last_change: Parameters | None = None


class TrainingRound:
    def __init__(self, training: LocalTraining, own: WorkingSet, share: float) -> None:
        """This worker has that `share` of the round's rows."""
        self._training, self._model, self._own = training, training.model, own
        self.asking, self._share = ask(own.ids, training.workers), np.float32(share)
        rule, own_share = training.rule, self._share
        self._rule = rule._replace(
            lr=rule.lr / own_share, v_lr=rule.v_lr / own_share, l1=rule.l1 * own_share
        )

    def longest(self, features: int) -> int:
        return 2 + features * (4 + 2 * self._model.dim)

    def serve(self, requests: list[Array]) -> list[Array]:
        parameters = self._model.parameters
        self._slots = [self._model.index.find(ids) for ids in requests]
        return [
            self._encode(_states(parameters, slots), self._scales(slots)) for slots in self._slots
        ]

    def receive(self, weights: list[Array]) -> None:
        size, places, scaled = len(self._own.ids), self.asking.places, self._training.scaled
        parts = [self._decode(m, len(own), scaled) for m, own in zip(weights, places, strict=True)]
        factors = aligned(
            1 + sum(len(s.factors) for s, _ in parts), 2 * self._model.width, np.empty
        )
        factors[0] = 0
        self._copy = self._model.blank()._replace(
            cells=np.empty(size, CELL), factors=factors, scales=np.empty(size * scaled, np.float32)
        )
        for (states, scales), own in zip(parts, places, strict=True):
            write_states(states, own, self._share, self._rule, self._copy)
            if scaled:
                self._copy.scales[own] = scales
        if self._training.last_change:
            again = np.flatnonzero(self._own.earlier >= 0).astype(np.uint32)
            change = _states(self._training.last_change, self._own.earlier[again].astype(np.uint32))
            _merge(change, again, _CARRIED, self._rule, self._copy)
        self._start = self._copy.copy()

    def compute(self, half: int) -> float:
        """Returns the summed loss."""
        size, batch_size = self._own.rows.size, self._training.batch_size
        middle = min(-(-size // (2 * batch_size)) * batch_size, size)
        order = np.arange(middle, size) if half else np.arange(middle)
        return self._training.descend(self._copy, self._own.rows, order, self._rule)

    def reply(self) -> list[Array]:
        subtract(self._copy, self._rule, change := self._start)
        self._training.last_change = change
        return [self._encode(_states(change, own), ALL_ONES) for own in self.asking.places]

    def merge(self, replies: list[Array]) -> None:
        for message, slots in zip(replies, self._slots, strict=True):
            change, _ = self._decode(message, len(slots), scaled=False)
            _merge(change, slots, _WHOLE, self._training.rule, self._model.parameters)

    def _scales(self, slots: Array) -> Array:
        scales = self._model.parameters.scales
        return scales[slots] if len(scales) else np.ones(len(slots) * self._training.scaled, "f4")

    def _encode(self, states: FeatureStates, scales: Array) -> Array:
        """The factors go without their padding."""
        flags = np.packbits(states.has_factors)
        flags = np.append(flags, np.zeros(-len(flags) % 4, np.uint8)).view(np.float32)
        factors = states.factors.reshape(2 * len(states.factors), self._model.width)[
            :, : self._model.dim
        ]
        return np.concatenate([states.linear.ravel(), scales, flags, factors.ravel()])

    def _decode(self, message: Array, size: int, scaled: bool) -> tuple[FeatureStates, Array]:
        ends = np.cumsum([2 + 2 * size, size * scaled, -(-size // 32)])
        linear, scales, flags, rest = np.split(message, ends)
        has_factors = np.unpackbits(flags.view(np.uint8), count=size).view(bool)
        count, dim, width = np.count_nonzero(has_factors), self._model.dim, self._model.width
        factors = rest[: 2 * count * dim].reshape(2 * count, dim)
        if dim < width:
            factors = np.pad(factors, [(0, 0), (0, width - dim)])
        return FeatureStates(
            linear.reshape(-1, 2), has_factors, factors.reshape(count, 2 * width)
        ), scales


def _states(model: Parameters, slots: Array) -> FeatureStates:
    size = len(slots)
    factors = aligned(min(size, model.used[0]), model.factors.shape[1], np.empty)
    states = FeatureStates(np.empty((1 + size, 2), np.float32), np.empty(size, bool), factors)
    return states._replace(
        factors=factors[: read_states(model, slots, states, np.empty(size, "i4"))]
    )


def _merge(
    change: FeatureStates, slots: Array, share: np.float32, rule: Rule, model: Parameters
) -> None:
    merge(change, slots, share, rule, model, np.empty(len(slots), np.int32))
