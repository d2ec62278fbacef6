"""What a worker does for one step: with its own batch, and as the owner of some features."""

from collections.abc import Callable

import numpy as np

from looseknit.fm.kernels import steps
from looseknit.fm.kernels.batches import gather
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.gradients import BatchWeights, Objective, new_weights
from looseknit.fm.kernels.messages import add_packed, unpack
from looseknit.fm.kernels.steps import StepBuffers
from looseknit.fm.kernels.updates import pull
from looseknit.fm.model import Model
from looseknit.fm.rows import Rows, room_for
from looseknit.fm.sharded.requests import ask, look_up

Apply = Callable[[Array, BatchWeights], None]
"""Takes slots, and their gradient summed over all workers' batches."""


class Step:
    """The methods are its stages, in order."""

    def __init__(
        self, model: Model, source: Rows, chosen: Array, shared: StepBuffers, workers: int
    ) -> None:
        """Steps compute one at a time, so they share all their room but that for the rows."""
        rows = room_for(len(chosen), len(shared.batch.rows.keys), np.uint32)
        self._room = shared._replace(batch=shared.batch._replace(rows=rows))
        self._model, self._source, self.chosen = model, source, chosen
        self._entries, self._distinct = gather(source, chosen, self._room.batch)
        self.asking = ask(shared.batch.features[: self._distinct], workers)
        self.gradient = shared.gradient

    def serve(self, requests: list[Array]) -> BatchWeights:
        self.asked = look_up(requests, self._model.index)
        served = new_weights(len(self.asked.slots), self._model.width)
        self._served_factors = pull(self._model.parameters, self.asked.slots, served)
        self._served_rows = served.row
        return served

    def receive(self, messages: list[Array]) -> None:
        self._factors, dim = 1, self._model.dim
        for message, places in zip(messages, self.asking.places, strict=True):
            self._factors = unpack(message, places, dim, self._room.weights, self._factors)

    def score(self, out: Array) -> float:
        """For consecutive rows. `out` has a place for each row of the source."""
        if len(self.chosen):
            own = out[self.chosen[0] : self.chosen[-1] + 1]
            steps.score_from(self._source, self._entries, self._room, own)
        return 0.0

    def learn(self, objective: Objective) -> float:
        """Returns the summed loss."""
        sizes = len(self.chosen), self._entries, self._distinct, self._factors
        return steps.learn_from(self._source, *sizes, objective, self._room)

    def update(self, messages: list[Array], apply: Apply) -> None:
        total = new_weights(len(self.asked.slots), self._model.width)
        total = total._replace(row=self._served_rows)
        total.w[:], total.V[: self._served_factors] = 0, 0
        for message, places in zip(messages, self.asked.places, strict=True):
            add_packed(message, places, self._model.dim, total)
        apply(self.asked.slots, total)
