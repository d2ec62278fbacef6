"""Passes over rows, where each worker has its own rows and owns the features that hash to it."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

from looseknit.fm.data.pile import Pile
from looseknit.fm.engine import Engine, Route, batches_of
from looseknit.fm.kernels.batches import most_entries
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.gradients import BatchWeights, Objective
from looseknit.fm.kernels.messages import find_owners
from looseknit.fm.kernels.updates import Parameters, Rule, add_up, push
from looseknit.fm.model import LARGE_VALUE, Model
from looseknit.fm.rows import Rows, no_rows
from looseknit.fm.sharded.buffers import Buffers
from looseknit.fm.sharded.local_training import LocalTraining, TrainingRound
from looseknit.fm.sharded.requests import ask, distinct, united
from looseknit.fm.sharded.schedule import ROUNDS_IN_FLIGHT, run_rounds
from looseknit.fm.sharded.step import GradientStep, ScoringStep
from looseknit.fm.sharded.team import ClusterTeam
from looseknit.fm.sharded.working_set import Numbering, WorkingSet

_PASS_ROWS = 1 << 14
_ROUND_ROWS = 1 << 16
"""The most for each thread. Longer rounds send less for each row, and take more memory."""
_ROUNDS_A_STRETCH, _SHORT_ROUNDS_A_STRETCH = 8, 256
"""Between stretches nothing is under way, so a checkpoint can be taken."""

_SIGHTING = np.dtype([("id", "u8"), ("times", "u4"), ("largest", "f4")])


class ShardedEngine(Engine):
    """Every worker must make each call, if only with no rows.

    Keys are ids, but for the rows that stay in memory, which have a `Numbering`.
    """

    key = np.uint64
    team: ClusterTeam

    def __init__(self, model: Model, threads: int, team: ClusterTeam, delay: int | None) -> None:
        super().__init__(model, threads, delay)
        self.team, self._delay = team, delay
        self._buffers = itertools.cycle([Buffers() for _ in range(ROUNDS_IN_FLIGHT)])
        self.deals_rows, self._dealer = delay != 0, np.random.default_rng(team.rank)
        self._longest_round = _ROUND_ROWS * min(team.gather(self._trainers))
        # n for the rate, and its root because a worker's own squares lower that rate late.
        self.batches_at_once = team.size if delay == 0 else self._trainers * team.size**1.5

    def owns(self, ids: Array) -> Array:
        owners = np.empty(len(ids), np.uint32)
        find_owners(np.array(ids), self.team.size, owners)
        return owners == self.team.rank

    def deal(self, rows: Rows) -> Rows:
        """At random: in a round, a worker whose rows are all of a kind would fit only that kind."""
        if not self.deals_rows:
            return rows
        shuffled, size = self._dealer.permutation, self.team.size
        takers = shuffled(size)[shuffled(rows.size) % size]
        parts = [rows.take(np.flatnonzero(takers == peer)) for peer in range(size)]
        received = self.team.exchange([part.as_bytes() for part in parts])
        pile = Pile(self.key, sum(map(len, received)))
        for part in received:
            pile.add(Rows.from_bytes(part))
        return pile.finish()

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

    def keep(self, train: Rows, held: Rows) -> tuple[Rows, Rows]:
        self._kept = Numbering([train, held], self.team, self.model.index)
        train, held = self._kept.keyed
        return train, held

    def ids_of(self, keys: Array) -> Array:
        return keys if keys.dtype == self.key else self._kept.ids[keys]

    def route(self, keys: Array) -> Route:
        return _RouteToOwners(self.ids_of(keys), self)

    def stretch(self, batch_size: int, seen: int) -> int:
        """The workers' rounds together have a quarter of the rows seen, up to the limit."""
        rows = _ROUNDS_A_STRETCH * min(seen // (4 * self.team.size), self._longest_round)
        batches = max(rows // batch_size, _ROUNDS_A_STRETCH)
        if self._delay is not None:
            batches = min(batches, _SHORT_ROUNDS_A_STRETCH * (1 + self._delay))
        return batch_size * batches

    def train(
        self, rows: Rows, order: Array, batch_size: int, objective: Objective, rule: Rule
    ) -> float:
        if self._delay == 0:
            return self._train_in_step(rows, order, batch_size, objective, rule)

        def descend(copy: Parameters, rows: Rows, order: Array, rule: Rule) -> float:
            return self.descend(copy, rows, order, batch_size, objective, rule)

        team, batches = self.team, -(-len(order) // (batch_size * _ROUNDS_A_STRETCH))
        if self._delay is not None:  # a batch lacks the rest of its round, and the one before
            batches = min(batches, (1 + self._delay) // 2)
        length = max(batches, 1) * batch_size
        reports = team.gather([len(order), length, len(self.model.parameters.scales)])
        sizes, lengths, scales = np.transpose(reports)
        training = LocalTraining(self.model, rule, batch_size, descend, bool(scales.any()))

        def round(number: int, own: WorkingSet) -> TrainingRound:
            everyone = np.clip(sizes - number * lengths, 0, lengths).sum()
            return TrainingRound(training, own, own.rows.size / everyone or 1.0)

        sets, most = self._working_sets(rows, order, length)
        return run_rounds(team, (round(*pair) for pair in enumerate(sets)), most)

    def add_gradient(self, rows: Rows, objective: Objective, whole: BatchWeights) -> float:
        apply = partial(add_up, self.model.parameters, whole=whole)
        sets, most = self._working_sets(rows, np.arange(rows.size), _PASS_ROWS)
        steps = (GradientStep(self.model, own, objective, apply) for own in sets)
        return run_rounds(self.team, steps, most)

    def margins(self, rows: Rows) -> Array:
        out = np.empty(rows.size, np.float32)
        sets, most = self._working_sets(rows, np.arange(rows.size), _PASS_ROWS)
        steps = (
            ScoringStep(self.model, own, out[number * _PASS_ROWS :])
            for number, own in enumerate(sets)
        )
        run_rounds(self.team, steps, most)
        return out

    def _train_in_step(
        self, rows: Rows, order: Array, batch_size: int, objective: Objective, rule: Rule
    ) -> float:
        """One update from the joined batches of all workers, and then the next."""
        apply = partial(push, self.model.parameters, rule=rule)
        sets, most = self._working_sets(rows, order, batch_size)
        steps = (GradientStep(self.model, own, objective, apply) for own in sets)
        return sum(run_rounds(self.team, iter([step]), most) for step in steps)

    def _working_sets(
        self, rows: Rows, order: Array, length: int
    ) -> tuple[Iterator[WorkingSet], int]:
        """Of `length` rows each, as many as any worker has. Also a bound on their features."""
        # A worker with no rows, or with all in memory, still serves those who number theirs.
        is_kept = rows.keys.dtype != self.key
        if not all(self.team.gather(is_kept)):
            numbering = Numbering(
                [no_rows() if is_kept else rows.take(order)], self.team, self.model.index
            )
        if is_kept:
            numbering = self._kept
        else:
            (rows,), order = numbering.keyed, np.arange(len(order))
        parts, entries = batches_of(order, length), most_entries(rows.starts, order, length)
        own = [len(parts), min(entries, len(numbering.ids))]
        count, most = np.max(self.team.gather(own), axis=0).tolist()
        parts += [order[:0]] * (count - len(parts))
        sets = (
            numbering.working_set(rows, chosen, entries, next(self._buffers).rewound())
            for chosen in parts
        )
        return sets, most


class _RouteToOwners(Route):
    def __init__(self, ids: Array, engine: ShardedEngine) -> None:
        self._team, self._size, self._asking = engine.team, len(ids), ask(ids, engine.team.size)
        self._asked = united(
            [engine.model.index.find(part) for part in self._team.exchange(self._asking.requests)]
        )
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
