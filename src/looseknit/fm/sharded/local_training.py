"""A round of the stochastic solver. `kernels/rounds.py` has the rule by which changes merge."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.rounds import merge, subtract, write_states
from looseknit.fm.kernels.updates import CELL, Parameters, Rule
from looseknit.fm.model import Model
from looseknit.fm.rows import ALL_ONES, Rows
from looseknit.fm.sharded.buffers import RoundBuffers
from looseknit.fm.sharded.state_messages import decode, encode, room_needed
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
        self, training: LocalTraining, own: WorkingSet, buffers: RoundBuffers, share: float
    ) -> None:
        """This worker has that `share` of the round's rows."""
        self._training, self._model = training, training.model
        self.own, self.buffers = own, buffers
        rule, part = training.rule, np.float32(share)
        self._rule = rule._replace(lr=rule.lr / part, v_lr=rule.v_lr / part, l1=rule.l1 * part)
        self._share = part

    def longest(self, features: int) -> int:
        return room_needed(features, self._model.dim)

    def serve(self, requests: list[Array]) -> list[Array]:
        self._requests, model = requests, self._model.parameters
        return [self._encode(model, slots, self._scales(slots)) for slots in requests]

    def receive(self, weights: list[Array]) -> None:
        own, buffers, model, scaled = self.own, self.buffers, self._model, self._training.scaled
        sizes = map(len, own.slots)
        parts = [decode(*pair, model.dim, scaled) for pair in zip(weights, sizes, strict=True)]
        rows = 1 + sum(len(states.factors) for states, _ in parts)
        self._copy = copy = model.blank()._replace(
            cells=buffers.empty(CELL, len(own.keys)),
            factors=buffers.empty(np.float32, rows, 2 * model.width),
            scales=np.concatenate([scales for _, scales in parts]),
        )
        copy.factors[0] = 0
        for (states, _), span in zip(parts, own.spans, strict=True):
            write_states(states, self._share, self._rule, copy._replace(cells=copy.cells[span]))
        room = buffers.empty(np.float32, self.longest(len(own.keys)))
        if self._training.last:
            last, change = self._training.last
            here, there = own.shared_with(last)
            carried = encode(change, there, ALL_ONES, model.dim, room)
            self._merge(carried, here, _CARRIED, self._rule, copy)
        self._start = copy._replace(
            intercept=copy.intercept.copy(),
            cells=buffers.copy_of(copy.cells),
            factors=buffers.copy_of(copy.factors),
        )

    def compute(self, half: int) -> float:
        """Returns the summed loss."""
        chosen, batch_size = self.own.chosen, self._training.batch_size
        middle = -(-len(chosen) // (2 * batch_size)) * batch_size
        order = chosen[middle:] if half else chosen[:middle]
        return self._training.descend(self._copy, self.own.rows, order, self._rule)

    def reply(self) -> list[Array]:
        subtract(self._copy, self._rule, change := self._start)
        self._training.last = self.own, change
        numbers = np.arange(len(self.own.keys), dtype=np.uint32)
        return [self._encode(change, numbers[span], ALL_ONES) for span in self.own.spans]

    def merge(self, replies: list[Array]) -> None:
        for message, slots in zip(replies, self._requests, strict=True):
            self._merge(message, slots, _WHOLE, self._training.rule, self._model.parameters)

    def _scales(self, slots: Array) -> Array:
        scales = self._model.parameters.scales
        return scales[slots] if len(scales) else np.ones(len(slots) * self._training.scaled, "f4")

    def _encode(self, source: Parameters, slots: Array, scales: Array) -> Array:
        room = self.buffers.empty(np.float32, self.longest(len(slots)))
        return encode(source, slots, scales, self._model.dim, room)

    def _merge(
        self, message: Array, slots: Array, share: np.float32, rule: Rule, target: Parameters
    ) -> None:
        change, _ = decode(message, len(slots), self._model.dim, scaled=False)
        merge(change, slots, share, rule, target, np.empty(len(slots), np.int32))
