"""Passes over rows, where each worker has its own rows and owns the features that hash to it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import numpy as np

from looseknit.fm.engine import Engine, Route, batches_of
from looseknit.fm.kernels.batches import most_entries
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.gradients import BatchWeights, Objective
from looseknit.fm.kernels.messages import find_owners
from looseknit.fm.kernels.updates import Rule, add_up, push
from looseknit.fm.model import LARGE_VALUE, Model
from looseknit.fm.rows import Rows
from looseknit.fm.sharded.letters import Mail
from looseknit.fm.sharded.pipeline import Pipeline, Timetable
from looseknit.fm.sharded.requests import ask, distinct, look_up
from looseknit.fm.sharded.step import Apply, Step
from looseknit.fm.sharded.team import ClusterTeam

DEFAULT_DELAY = 2

_PASS_BATCH = 4096
_STRETCH_STEPS, _STRETCH_ROWS = 256, 1 << 18
"""Between stretches nothing is under way, so a checkpoint can be taken."""

_SIGHTING = np.dtype([("id", "u8"), ("times", "u4"), ("largest", "f4")])


class ShardedEngine(Engine):
    """Keys are ids. Every worker must make each call, if only with no rows."""

    key = np.uint64
    team: ClusterTeam

    def __init__(self, model: Model, threads: int, team: ClusterTeam, delay: int | None) -> None:
        super().__init__(model, threads)
        self.team, delay = team, DEFAULT_DELAY if delay is None else delay
        self._timetable, self._mail = Timetable.with_delay(delay), Mail(team)
        self.batches_at_once = team.size * (1 + delay)

    def owns(self, ids: Array) -> Array:
        owners = np.empty(len(ids), np.uint32)
        find_owners(np.array(ids), self.team.size, owners)
        return owners == self.team.rank

    def meet(self, rows: Rows) -> Rows:
        ids, places = distinct(rows.keys)
        seen = np.zeros(len(ids), _SIGHTING)
        seen["id"], seen["times"] = ids, np.bincount(places, minlength=len(ids))
        large = np.flatnonzero(np.abs(rows.values) > LARGE_VALUE)
        np.maximum.at(seen["largest"], places[large], np.abs(rows.values[large]))
        for own in self.team.exchange([seen.take(p) for p in ask(ids, self.team.size).places]):
            self.model.meet(own["id"].copy(), own["largest"], own["times"].copy())
        return rows

    def with_keys(self, rows: Rows) -> Rows:
        return rows

    def ids_of(self, keys: Array) -> Array:
        return keys

    def route(self, keys: Array) -> Route:
        return _RouteToOwners(keys, self)

    def stretch(self, batch_size: int) -> int:
        return batch_size * max(1, min(_STRETCH_STEPS, _STRETCH_ROWS // batch_size))

    def train(
        self, rows: Rows, order: Array, batch_size: int, objective: Objective, rule: Rule
    ) -> float:
        """A step is one update, from the joined batches of all workers."""
        apply = partial(push, self.model.parameters, rule=rule)
        return self._run(rows, order, batch_size, lambda step: step.learn(objective), apply)

    def add_gradient(self, rows: Rows, objective: Objective, whole: BatchWeights) -> float:
        apply, order = partial(add_up, self.model.parameters, whole=whole), np.arange(rows.size)
        return self._run(rows, order, _PASS_BATCH, lambda step: step.learn(objective), apply)

    def margins(self, rows: Rows) -> Array:
        out = np.empty(rows.size, np.float32)
        self._run(rows, np.arange(rows.size), _PASS_BATCH, lambda step: step.score(out), None)
        return out

    def _run(
        self,
        rows: Rows,
        order: Array,
        batch_size: int,
        compute: Callable[[Step], float],
        apply: Apply | None,
    ) -> float:
        workers, batches = self.team.size, batches_of(order, batch_size)
        entries = most_entries(rows.starts, order, batch_size)
        count, longest = np.max(self.team.gather([len(batches), entries]), axis=0).tolist()
        if not count:
            return 0.0
        batches += [order[:0]] * (count - len(batches))
        room = self._take_room(0, entries)
        steps = (Step(self.model, rows, chosen, room, workers) for chosen in batches)
        with ThreadPoolExecutor(1) if self.threads > 1 else nullcontext() as helper:
            shape = self._timetable, workers, self.model.dim, longest
            loss = Pipeline(self._mail, *shape, compute, apply, helper).run(steps, count)
        self._spare.append(room)
        return loss


class _RouteToOwners(Route):
    def __init__(self, ids: Array, engine: ShardedEngine) -> None:
        self._team, self._size, self._asking = engine.team, len(ids), ask(ids, engine.team.size)
        self._asked = look_up(self._team.exchange(self._asking.requests), engine.model.index)
        super().__init__(self._asked.slots)

    def to_owners(self, by_key: Array) -> Array:
        return self._carry(by_key, self._asking.places, self._asked.places, len(self.slots))

    def from_owners(self, by_slot: Array) -> Array:
        return self._carry(by_slot, self._asked.places, self._asking.places, self._size)

    def _carry(self, numbers: Array, sent: list[Array], got: list[Array], size: int) -> Array:
        sums = np.zeros((size, *numbers.shape[1:]), numbers.dtype)
        for places, part in zip(got, self._team.exchange([numbers[p] for p in sent]), strict=True):
            sums[places] += part
        return sums
