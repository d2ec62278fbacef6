"""One batch's round trip: ask for its weights, serve the others' requests, compute, and update."""

from collections.abc import Callable

import numpy as np

from looseknit.fm.kernels import steps
from looseknit.fm.kernels.batches import gather
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.gradients import Objective, Weights, new_weights
from looseknit.fm.kernels.messages import add_packed, longest_message, pack, unpack
from looseknit.fm.kernels.steps import Workspace
from looseknit.fm.kernels.updates import pull
from looseknit.fm.model import Model
from looseknit.fm.rows import Rows
from looseknit.fm.sharded.requests import ask, look_up
from looseknit.fm.sharded.team import FIRST_FREE_TAG, ClusterTeam, Transfer

_REQUESTS, _WEIGHTS, _GRADIENTS = range(3)
_TAGS = 1024
"""More than the steps that are ever under way at once."""


class Step:
    """Every worker takes the same stages of the same steps, in the same order."""

    def __init__(self, model: Model, team: ClusterTeam, number: int, room: Workspace) -> None:
        self.room = room
        self._model, self._team, self._tag = model, team, FIRST_FREE_TAG + 3 * (number % _TAGS)
        self._sent: list[Transfer] = []

    def ask(self, rows: Rows, chosen: Array, longest_request: int) -> None:
        self._rows, self._size, team = rows, len(chosen), self._team
        rooms = list(np.empty((team.size, 1 + longest_request), np.uint64))
        self._entries, self._distinct = gather(rows, chosen, self.room.batch)
        self._asking = ask(self.room.batch.features[: self._distinct], team.size)
        rooms[team.rank] = self._asking.requests[team.rank]
        self._requests = team.receive(self._tag + _REQUESTS, rooms)
        self._weights = team.receive(self._tag + _WEIGHTS, self._rooms(self._asking.places))
        self._sent.append(team.send(self._tag + _REQUESTS, self._asking.requests))

    def serve(self, learns: bool) -> None:
        model, team = self._model, self._team
        self._asked = look_up(self._requests.wait(), model.index)
        if learns:
            self._gradients = team.receive(self._tag + _GRADIENTS, self._rooms(self._asked.places))
        self._served = new_weights(len(self._asked.slots), model.width)
        self._factors = pull(model.parameters, self._asked.slots, self._served)
        self._send(_WEIGHTS, self._served, self._asked.places, self._weights)

    def score(self, out: Array) -> float:
        self._unpack()
        steps.score_from(self._rows, self._entries, self.room, out)
        return 0.0

    def learn(self, objective: Objective) -> float:
        """Returns the summed loss."""
        sizes = self._size, self._entries, self._distinct, self._unpack()
        loss = steps.learn_from(self._rows, *sizes, objective, self.room)
        self._send(_GRADIENTS, self.room.gradient, self._asking.places, self._gradients)
        return loss

    def update(self, apply: Callable[[Array, Weights], None]) -> None:
        """`apply` takes slots, and their gradient summed over all workers' batches."""
        gradient = self._served
        gradient.intercept[:], gradient.w[:], gradient.V[: self._factors] = 0, 0, 0
        for message, places in zip(self._gradients.wait(), self._asked.places, strict=True):
            add_packed(message[None], places, self._model.dim, gradient)
        apply(self._asked.slots, gradient)

    def close(self) -> None:
        for transfer in self._sent:
            transfer.wait()

    def _unpack(self) -> int:
        rows = 1
        for message, places in zip(self._weights.wait(), self._asking.places, strict=True):
            rows = unpack(message[None], places, self._model.dim, self.room.weights, rows)
        return rows

    def _rooms(self, places: list[Array]) -> list[Array]:
        return [np.empty(longest_message(len(p), self._model.dim), np.float32) for p in places]

    def _send(self, kind: int, weights: Weights, places: list[Array], coming: Transfer) -> None:
        """This worker's own message goes straight to where it is awaited."""
        rooms = self._rooms(places)
        rooms[self._team.rank] = coming.parts[self._team.rank]
        messages = [
            room[: pack(weights, chosen, self._model.dim, room[None])]
            for room, chosen in zip(rooms, places, strict=True)
        ]
        self._sent.append(self._team.send(self._tag + kind, messages))
