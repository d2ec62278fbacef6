"""Block coordinate descent on the summed loss + l1 |w|_1 + l2 |w|^2 / 2, for a linear model.

The features of a block take a Newton step at once, each within its own trust region.
With an anchor, its parabolas stand for the loss of the earlier rows.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from looseknit.errors import UsageError
from looseknit.fm.engine import Route
from looseknit.fm.kernels.compiling import Array, at, kernel, one_or
from looseknit.fm.kernels.gradients import Objective, derivatives
from looseknit.fm.kernels.memory import prefetch
from looseknit.fm.solvers.base import Outcome, Pause, Problem, Solver
from looseknit.fm.solvers.column_blocks import ColumnBlock, cut_into_blocks
from looseknit.fm.threads import in_order

_WIDEST_REGION = 5.0
_TINY = 1e-10
_ENTRIES_A_THREAD = 1 << 16
_AHEAD = 16

_ROW = np.dtype([("margin", "f4"), ("label", "f4"), ("weight", "f4"), ("unused", "f4")])


class Bcd(Solver):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if any(self._team.gather(problem.data.on_disk)):
            raise UsageError("--solver bcd needs its rows in memory. Raise --memory or --workers.")
        (self._rows,) = problem.data.windows("train")
        self._table = np.zeros(self._rows.size, _ROW)
        """All that an entry needs of its row, in one cache line."""
        self._table["label"] = self._rows.labels
        self._table["weight"] = self._rows.weights if len(self._rows.weights) else 1
        blocks = cut_into_blocks(self._rows, self._engine, problem.rows.rows, self._recipe)
        self._blocks = [(block, self._engine.route(block.keys)) for block in blocks]
        self._regions = np.ones(len(self._model.counts), np.float32)

    def epoch(self, number: int, pause: Pause) -> Outcome:
        recipe, objective = self._recipe, self._problem.objective
        order = np.arange(len(self._blocks))
        self._table["margin"] = self._engine.margins(self._rows)  # so that rounding cannot build up
        if recipe.shuffle:
            np.random.default_rng([recipe.seed, number]).shuffle(order)
        for position in order:
            self._descend(*self._blocks[position])
        if recipe.intercept:
            _, slope, curvature = self._team.total(_sum_rows(self._table, objective))
            if anchor := self._problem.anchor:
                (held,), (now,) = anchor.intercept, self._model.parameters.intercept
                slope += held["root"] * (now["w"] - held["w"])
                curvature += held["root"]
            move = np.float32(np.clip(-recipe.lr * slope / (curvature + _TINY), -1, 1))
            self._model.parameters.intercept["w"] += move
            self._table["margin"] += move
        w = self._model.parameters.cells["w"].astype(np.float64)
        centre, stiffness, pull = self._parabolas(slice(None))
        penalty = (recipe.l1 * np.abs(w) - pull * w + stiffness / 2 * (w - centre) ** 2).sum()
        loss, penalty = self._team.total([_sum_rows(self._table, objective)[0], penalty]).tolist()
        return Outcome(loss / self._problem.rows.weight, loss + penalty)

    def state(self) -> dict[str, Array]:
        return {"regions": self._regions}

    def restore(self, state: dict[str, Array]) -> None:
        if len(state["regions"]) == len(self._regions):
            self._regions = state["regions"].copy()

    def _descend(self, block: ColumnBlock, route: Route) -> None:
        recipe, model, slots = self._recipe, self._model.parameters, route.slots
        sums = np.zeros((len(block.keys), 2))
        self._on_threads(block, _sum_columns, self._table, self._problem.objective, sums)
        slope, curvature = route.to_owners(sums).T
        scale = model.scales[slots].astype(np.float64) if len(model.scales) else 1.0
        w, region = model.cells["w"][slots].astype(np.float64), self._regions[slots]
        centre, stiffness, pull = self._parabolas(slots)
        curvature = (curvature * scale**2 + stiffness) / recipe.lr + _TINY
        slope = slope * scale + stiffness * (w - centre) - pull
        free = w - slope / curvature
        goal = np.sign(free) * np.maximum(np.abs(free) - recipe.l1 / curvature, 0)
        move = np.clip(goal - w, -region, region) * (self._model.counts[slots] >= recipe.min_count)
        model.cells["w"][slots], model.cells["z"][slots] = w + move, -slope
        self._regions[slots] = np.minimum(_WIDEST_REGION, 2 * np.abs(move) + 0.1)
        _shift_margins(block, route.from_owners((move * scale).astype(np.float32)), self._table)

    def _parabolas(self, slots: Array | slice) -> tuple[Any, Any, Any]:
        """The centre, the curvature and the downward slope there, of all but the loss and l1.

        At the anchor, earlier rows pulled a weight just as hard as l1 did. If it was 0, z has their
        pull, so a feature that is too rare to outweigh l1 in one update does so over several.
        """
        recipe, anchor = self._recipe, self._problem.anchor
        if not anchor:
            return 0.0, recipe.l2, 0.0
        cells = anchor.cells[slots]
        pull = np.where(cells["w"], np.sign(cells["w"]) * recipe.l1, cells["z"])
        return cells["w"], cells["root"] + recipe.l2, np.clip(pull, -recipe.l1, recipe.l1)

    def _on_threads(self, block: ColumnBlock, work: Callable[..., None], *arguments: Any) -> None:
        first, last = block.starts[0], block.starts[-1]
        threads = int(np.clip((last - first) // _ENTRIES_A_THREAD, 1, self._engine.threads))
        cuts = np.searchsorted(block.starts, np.linspace(first, last, threads + 1)[:-1]).tolist()
        shares = zip(cuts, [*cuts[1:], len(block.keys)], strict=True)
        list(in_order([functools.partial(work, block, *s, *arguments) for s in shares], threads))


@kernel
def _sum_columns(
    block: ColumnBlock, first: int, last: int, table: Array, objective: Objective, out: Array
) -> None:
    """The first and second derivatives of the loss by each of those columns' weights."""
    for column in range(first, last):
        slopes = curvatures = 0.0
        for entry in range(block.starts[column], block.starts[column + 1]):
            prefetch(table, block.rows[at(min(entry + _AHEAD, len(block.rows) - 1))], 0)
            row, x = table[block.rows[at(entry)]], np.float64(one_or(block.values, entry))
            _, slope, curvature = derivatives(objective, row.margin, row.label)
            slopes += row.weight * slope * x
            curvatures += row.weight * curvature * x * x
        out[column, 0], out[column, 1] = slopes, curvatures


@kernel
def _shift_margins(block: ColumnBlock, moves: Array, table: Array) -> None:
    for column in range(len(moves)):
        if moves[column]:
            for entry in range(block.starts[column], block.starts[column + 1]):
                table[block.rows[at(entry)]].margin += moves[column] * one_or(block.values, entry)


@kernel
def _sum_rows(table: Array, objective: Objective) -> tuple[float, float, float]:
    """The loss, and its first and second derivatives by the intercept."""
    losses = slopes = curvatures = 0.0
    for i in range(len(table)):
        row = table[i]
        loss, slope, curvature = derivatives(objective, row.margin, row.label)
        losses += row.weight * loss
        slopes += row.weight * slope
        curvatures += row.weight * curvature
    return losses, slopes, curvatures
