"""Rounds that leave the weights as they came: to score rows, or to find their gradient."""

from collections.abc import Callable

import numpy as np

from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.gradients import BatchWeights, Objective, backward, forward, new_weights
from looseknit.fm.kernels.lanes import aligned
from looseknit.fm.kernels.messages import add_packed, longest_message, pack, unpack
from looseknit.fm.kernels.updates import pull
from looseknit.fm.model import Model
from looseknit.fm.rows import Rows
from looseknit.fm.sharded.buffers import RoundBuffers
from looseknit.fm.sharded.requests import united
from looseknit.fm.sharded.working_set import WorkingSet

Apply = Callable[[Array, BatchWeights], None]
"""Takes slots, and their gradient summed over all workers' rows."""


class _StepWithWeights:
    def __init__(self, model: Model, own: WorkingSet, buffers: RoundBuffers) -> None:
        self._model, self.own, self.buffers = model, own, buffers
        self._places = [np.arange(span.start, span.stop, dtype=np.uint32) for span in own.spans]
        self._sums = aligned(1, model.width)

    def longest(self, features: int) -> int:
        return longest_message(features, self._model.dim)

    def serve(self, requests: list[Array]) -> list[Array]:
        self._asked = united(requests)
        self._served = new_weights(len(self._asked.slots), self._model.width)
        self._served_factors = pull(self._model.parameters, self._asked.slots, self._served)
        return self._packed(self._served, self._asked.places)

    def receive(self, weights: list[Array]) -> None:
        self._weights, self._factors = new_weights(len(self.own.keys), self._model.width), 1
        for message, places in zip(weights, self._places, strict=True):
            self._factors = unpack(
                message[None], places, self._model.dim, self._weights, self._factors
            )

    def _half(self, half: int) -> tuple[Array, Rows]:
        chosen = np.array_split(self.own.chosen, 2)[half]
        return chosen, self.own.rows.take(chosen)

    def _packed(self, weights: BatchWeights, places: list[Array]) -> list[Array]:
        rooms = [self.buffers.empty(np.float32, 1, self.longest(len(own))) for own in places]
        return [
            room[0, : pack(weights, own, self._model.dim, room)]
            for own, room in zip(places, rooms, strict=True)
        ]


class ScoringStep(_StepWithWeights):
    def __init__(self, model: Model, own: WorkingSet, buffers: RoundBuffers, out: Array) -> None:
        super().__init__(model, own, buffers)
        self._out = out

    def compute(self, half: int) -> float:
        chosen, rows = self._half(half)
        forward(rows, self._weights, self._sums, margins := np.empty(rows.size, np.float32))
        self._out[chosen] = margins
        return 0.0

    def reply(self) -> list[Array]:
        return [np.zeros(1, np.float32)] * len(self._places)

    def merge(self, replies: list[Array]) -> None:
        pass


class GradientStep(_StepWithWeights):
    def __init__(
        self,
        model: Model,
        own: WorkingSet,
        buffers: RoundBuffers,
        objective: Objective,
        apply: Apply,
    ) -> None:
        super().__init__(model, own, buffers)
        self._objective, self._apply = objective, apply

    def receive(self, weights: list[Array]) -> None:
        super().receive(weights)
        self._gradient = _zeros_like(self._weights, self._factors)

    def compute(self, half: int) -> float:
        """Returns the summed loss."""
        rows = self._half(half)[1]
        return backward(rows, self._weights, self._objective, self._sums, self._gradient)

    def reply(self) -> list[Array]:
        return self._packed(self._gradient, self._places)

    def merge(self, replies: list[Array]) -> None:
        total = _zeros_like(self._served, self._served_factors)
        for message, places in zip(replies, self._asked.places, strict=True):
            add_packed(message[None], places, self._model.dim, total)
        self._apply(self._asked.slots, total)


def _zeros_like(weights: BatchWeights, factors: int) -> BatchWeights:
    V = aligned(factors, weights.V.shape[1])
    return BatchWeights(np.zeros(1, np.float32), np.zeros_like(weights.w), weights.row, V)
