"""Passes over rows, where each worker has its own rows and owns the features that hash to it."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from looseknit.fm.centres import LARGE_VALUE
from looseknit.fm.engine import Engine, Pace, Route, batches_of
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.gradients import BatchWeights, Objective
from looseknit.fm.kernels.messages import find_owners
from looseknit.fm.kernels.updates import Parameters, Rule, add_up, push
from looseknit.fm.model import Model
from looseknit.fm.rows import Rows, joined
from looseknit.fm.sharded.buffers import RoundBuffers
from looseknit.fm.sharded.local_training import LocalTraining, TrainingRound
from looseknit.fm.sharded.requests import ask, distinct, united
from looseknit.fm.sharded.round_plan import RoundPlan
from looseknit.fm.sharded.schedule import ROUNDS_IN_FLIGHT, run_rounds
from looseknit.fm.sharded.step import GradientStep, ScoringStep
from looseknit.fm.sharded.team import ClusterTeam
from looseknit.fm.sharded.working_set import Numbering, WorkingSet, WorkingSets

_SIGHTING = np.dtype([("id", "u8"), ("times", "u4"), ("largest", "f4")])


class ShardedEngine(Engine):
    """Every worker must make each call, if only with no rows.

    Keys are ids, but for the rows that stay in memory, which have a `Numbering`.
    """

    key = np.uint64
    team: ClusterTeam

    def __init__(self, model: Model, threads: int, team: ClusterTeam, delay: int | None) -> None:
        super().__init__(model, threads, delay)
        self.team, self._delay, self._rows_met = team, delay, 0
        self._buffers = itertools.cycle([RoundBuffers() for _ in range(ROUNDS_IN_FLIGHT)])
        self._round_numbers = itertools.count(1)
        self.deals_rows, self._random = delay != 0, np.random.default_rng(team.rank)
        self._plan = RoundPlan(team.size, min(team.gather(self._trainers)), delay)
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
        shuffled, size = self._random.permutation, self.team.size
        takers = shuffled(size)[shuffled(rows.size) % size]
        parts = [rows.take(np.flatnonzero(takers == peer)) for peer in range(size)]
        received = self.team.exchange([part.as_bytes() for part in parts])
        return joined(list(map(Rows.from_bytes, received)))

    def meet(self, rows: Rows) -> Rows:
        (ids, places), self._rows_met = distinct(rows.keys), self._rows_met + rows.size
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
        """Dealt rows are stored in a random order, so that a round is one range of them."""
        features, rows = self.team.total([self.model.features_met, self._rows_met])
        self._plan, self._rows_met = replace(self._plan, features_a_row=features / max(rows, 1)), 0
        self._numbering = Numbering([train, held], self.team, self.model.index)
        train, held = self._numbering.keyed
        if self.deals_rows:
            mixed = self._random.permutation(train.size)
            train, self._unmixed = train.take(mixed), np.argsort(mixed).astype(np.uint32)
        self._numbering.keyed.clear()
        self._kept = [WorkingSets(self._numbering, part) for part in (train, held)]
        self._random = np.random.default_rng(self.team.rank)  # rows read again are dealt alike
        return train, held

    def ids_of(self, keys: Array) -> Array:
        return keys if keys.dtype == self.key else self._numbering.ids[keys]

    def route(self, keys: Array) -> Route:
        return _RouteToOwners(self.ids_of(keys), self)

    def input_order(self, rows: Rows) -> Array:
        return self._unmixed.astype(np.int64) if self._is_mixed(rows) else np.arange(rows.size)

    def shuffled(self, rows: Rows, order: Array, random: np.random.Generator) -> Array:
        if not self._is_mixed(rows) or self._delay or not len(order):
            return super().shuffled(rows, order, random)
        self._plan.shuffle_within_rounds(order, random)
        return order

    def stretch(self, batch_size: int, size: int, seen: int) -> int:
        return self._plan.stretch(batch_size, size, seen)

    def train(
        self, rows: Rows, order: Array, pace: Pace, objective: Objective, rule: Rule
    ) -> float:
        team, model, batch_size = self.team, self.model, pace.batch_size
        if self._delay == 0:  # one update from the joined batches of all workers, and then the next
            apply = partial(push, model.parameters, rule=rule)
            sets, most = self._working_sets(rows, order, batch_size)
            steps = (GradientStep(model, *pair, objective, apply) for pair in sets)
            return sum(run_rounds(team, iter([step]), most) for step in steps)

        length = self._plan.length(pace)
        reports = team.gather([len(order), length, len(model.parameters.scales)])
        sizes, lengths, scales = np.transpose(reports)

        def descend(copy: Parameters, rows: Rows, order: Array, rule: Rule) -> float:
            return self.descend(copy, rows, order, batch_size, objective, rule)

        def begin(number: int, own: WorkingSet, buffers: RoundBuffers) -> TrainingRound:
            everyone = np.clip(sizes - number * lengths, 0, lengths).sum()
            return TrainingRound(training, own, buffers, len(own.chosen) / everyone or 1.0)

        training = LocalTraining(model, rule, batch_size, descend, bool(scales.any()))
        sets, most = self._working_sets(rows, order, length)
        return run_rounds(team, (begin(number, *pair) for number, pair in enumerate(sets)), most)

    def add_gradient(self, rows: Rows, objective: Objective, whole: BatchWeights) -> float:
        apply = partial(add_up, self.model.parameters, whole=whole)
        sets, most = self._working_sets(rows, np.arange(rows.size), self._plan.longest)
        steps = (GradientStep(self.model, *pair, objective, apply) for pair in sets)
        return run_rounds(self.team, steps, most)

    def margins(self, rows: Rows) -> Array:
        out = np.empty(rows.size, np.float32)
        sets, most = self._working_sets(rows, np.arange(rows.size), self._plan.longest)
        run_rounds(self.team, (ScoringStep(self.model, *pair, out) for pair in sets), most)
        return out

    def _is_mixed(self, rows: Rows) -> bool:
        return self.deals_rows and rows.keys.dtype != self.key

    def _working_sets(
        self, rows: Rows, order: Array, length: int
    ) -> tuple[Iterator[tuple[WorkingSet, RoundBuffers]], int]:
        """Of `length` rows each, as many as any worker has. Also a bound on their features."""
        sets, rows, order = self._numbered(rows, order)
        parts = batches_of(order, length)
        kept = [sets.find(rows, part) for part in parts]
        before = [own.last.number if own else 0 for own in kept]
        reports = self.team.gather([min(length * sets.longest_row, len(rows.keys)), before])
        count = max(len(theirs) for _, theirs in reports)
        # Owners still have the requests of rounds that every worker repeats.
        repeats = all(before) and all(theirs == before for _, theirs in reports)

        def each() -> Iterator[tuple[WorkingSet, RoundBuffers]]:
            for _, part, own in itertools.zip_longest(range(count), parts, kept):
                own = own or sets.make(rows, order[:0] if part is None else part)
                if not repeats:
                    own.last.number, own.last.requests = next(self._round_numbers), []
                yield own, next(self._buffers).rewound()

        return each(), max(entries for entries, _ in reports)

    def _numbered(self, rows: Rows, order: Array) -> tuple[WorkingSets, Rows, Array]:
        has_ids = rows.keys.dtype == self.key
        if any(self.team.gather(has_ids)):  # the others must answer for their features
            own = [rows.take(order)] if has_ids else []
            numbering = Numbering(own, self.team, self.model.index)
        if has_ids:
            (rows,) = numbering.keyed
            return WorkingSets(numbering, rows), rows, np.arange(rows.size)
        kept = (sets for sets in self._kept if sets.keys is rows.keys)
        return next(kept, None) or WorkingSets(self._numbering, rows), rows, order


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
