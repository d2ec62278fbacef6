"""Passes over rows, for a model that is whole in this process."""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from looseknit.fm.kernels import steps
from looseknit.fm.kernels.batches import most_entries
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.gradients import BatchWeights, Objective
from looseknit.fm.kernels.steps import StepBuffers, new_workspace
from looseknit.fm.kernels.updates import Parameters, Rule, add_up
from looseknit.fm.model import Model
from looseknit.fm.rows import Rows
from looseknit.fm.team import Team
from looseknit.fm.threads import in_order

_PASS_BATCH = 2048
"""Rows at a time, in passes that change no weights."""

_ROWS_A_THREAD = 1 << 15

_Work = Callable[[Array, StepBuffers], float]


class Pace(NamedTuple):
    batch_size: int
    stretch: int
    """The most rows that `train` is given at a time."""


class Route:
    """Carries numbers between some features' keys here and the slots that hold them."""

    def __init__(self, slots: Array) -> None:
        self.slots = slots
        """Of the features that this worker owns, among those of any worker's keys."""

    def to_owners(self, by_key: Array) -> Array:
        """Summed over the workers."""
        return by_key

    def from_owners(self, by_slot: Array) -> Array:
        return by_slot


class Engine:
    """Here the keys of rows in memory are slots, which take half the room of ids."""

    key: type = np.uint32
    """Of the keys that `meet` and `with_keys` give."""
    deals_rows = False

    def __init__(self, model: Model, threads: int, max_delay: int | None = None) -> None:
        self.model, self.threads, self.team = model, threads, Team()
        self._trainers = threads if max_delay is None else min(threads, 1 + max_delay)
        self.batches_at_once: float = self._trainers
        """How many may be computed from the same weights, each blind to the others' updates."""
        self._spare: list[StepBuffers] = []

    def owns(self, ids: Array) -> Array:
        return np.ones(len(ids), bool)

    def deal(self, rows: Rows) -> Rows:
        """The rows for this worker to train on, of those that all workers have just read."""
        return rows

    def meet(self, rows: Rows) -> Rows:
        """Count the features of training rows. Returns them `with_keys`."""
        return rows._replace(keys=self.model.meet(rows.keys, rows.values))

    def with_keys(self, rows: Rows) -> Rows:
        """As the passes take them."""
        return rows._replace(keys=self.model.index.find(rows.keys))

    def keep(self, train: Rows, held: Rows) -> tuple[Rows, Rows]:
        """As the passes take rows that stay in memory. Only `train` has been met."""
        return train, self.with_keys(held)

    def ids_of(self, keys: Array) -> Array:
        return self.model.index.ids[keys]

    def route(self, keys: Array) -> Route:
        """For distinct keys."""
        return Route(keys)

    def input_order(self, rows: Rows) -> Array:
        """The numbers of training rows, in the order that they were read."""
        return np.arange(rows.size)

    def shuffled(self, rows: Rows, order: Array, random: np.random.Generator) -> Array:
        """For ascending numbers of training rows, which it may overwrite."""
        random.shuffle(order)
        return order

    def stretch(self, batch_size: int, size: int, seen: int) -> int:
        """How many of `size` rows to train on at a time, once all workers have had `seen`."""
        return self._trainers * _whole_batches(batch_size)

    def train(
        self, rows: Rows, order: Array, pace: Pace, objective: Objective, rule: Rule
    ) -> float:
        """Returns the summed loss."""
        return self.descend(self.model.parameters, rows, order, pace.batch_size, objective, rule)

    def descend(
        self,
        model: Parameters,
        rows: Rows,
        order: Array,
        batch_size: int,
        objective: Objective,
        rule: Rule,
    ) -> float:
        """`train` on parameters that are in this process. Threads update them without locks."""

        def work(own: Array, room: StepBuffers) -> float:
            return steps.train(model, rows, own, batch_size, objective, rule, room)

        return sum(self._share_out(rows, order, batch_size, work, self._trainers))

    def add_gradient(self, rows: Rows, objective: Objective, whole: BatchWeights) -> float:
        """Returns the summed loss."""
        model, lock = self.model.parameters, threading.Lock()

        def work(own: Array, room: StepBuffers) -> float:
            loss = 0.0
            for chosen in batches_of(own, _PASS_BATCH):
                part, distinct = steps.differentiate(model, rows, chosen, objective, room)
                with lock:
                    add_up(model, room.batch.features[:distinct], room.gradient, whole)
                loss += part
            return loss

        return sum(self._share_out(rows, np.arange(rows.size), _PASS_BATCH, work, self.threads))

    def margins(self, rows: Rows) -> Array:
        model, out = self.model.parameters, np.empty(rows.size, np.float32)

        def work(own: Array, room: StepBuffers) -> float:
            for chosen in batches_of(own, _PASS_BATCH):
                steps.score(model, rows, chosen, room, out[chosen[0] : chosen[-1] + 1])
            return 0.0

        list(self._share_out(rows, np.arange(rows.size), _PASS_BATCH, work, self.threads))
        return out

    def _share_out(
        self, rows: Rows, order: Array, batch_size: int, work: _Work, threads: int
    ) -> Iterator[float]:
        def job(own: Array) -> float:
            entries = most_entries(rows.starts, own, batch_size)
            room = self._take_room(min(batch_size, len(own)), entries)
            result = work(own, room)
            self._spare.append(room)
            return result

        shares = batches_of(order, _whole_batches(batch_size))
        jobs = [functools.partial(job, own) for own in shares]
        return in_order(jobs, max(1, min(threads, len(jobs))))

    def _take_room(self, size: int, entries: int) -> StepBuffers:
        """For a batch of so many rows and entries. Put it in `_spare` afterwards."""
        try:
            room = self._spare.pop()
            if room.batch.rows.size >= size and len(room.batch.rows.keys) >= entries:
                return room
        except IndexError:
            pass
        return new_workspace(size, entries + entries // 8, self.model.width)


def batches_of(order: Array, size: int) -> list[Array]:
    return [order[first : first + size] for first in range(0, len(order), size)]


def _whole_batches(batch_size: int) -> int:
    return max(1, _ROWS_A_THREAD // batch_size) * batch_size
