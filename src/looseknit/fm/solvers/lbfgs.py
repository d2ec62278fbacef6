"""L-BFGS on the summed loss + l2 |w|^2 / 2 + v_l2 |V|^2 / 2, with a Wolfe line search.

With an anchor, the penalties are on the distance from it, and its curvatures add to them.
Each worker holds its own features' part of every vector: the intercept, w, then V.
"""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from looseknit.fm.kernels.compiling import Array, kernel
from looseknit.fm.kernels.gradients import BatchWeights
from looseknit.fm.kernels.updates import Parameters
from looseknit.fm.rows import no_rows
from looseknit.fm.solvers.base import Outcome, Pause, Problem, Solver

_LONGEST_MOVE = 5.0
_TINY = 1e-10


class Point(NamedTuple):
    x: Array
    loss: float
    objective: float
    gradient: Array


class Lbfgs(Solver):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._rare = self._model.counts < self._recipe.min_count
        cells = self._model.parameters.cells
        cells["row"][self._rare & (cells["row"] < 0)] = 0
        self._model.give_factors(self._recipe.draw, even_at_zero=True)
        self._model.order_factors()
        self._pairs: deque[tuple[Array, Array]] = deque(maxlen=self._recipe.pairs)
        self._point: Point | None = None
        self._anchor = problem.anchor and self._as_vectors(problem.anchor)

    def epoch(self, number: int, pause: Pause) -> Outcome:
        here = self._point = self._point or self._evaluate(self._read())
        try:
            there = self._search(here)
            if there is None and self._pairs:  # the curvature that was learnt may mislead
                self._pairs.clear()
                there = self._search(here)
            if there is not None:
                move, change = there.x - here.x, there.gradient - here.gradient
                if self._dot(move, change) > 0:
                    self._pairs.append((move, change))
                self._point = there
        finally:
            self._write(self._point.x)
        mean_loss = self._point.loss / self._problem.rows.weight
        return Outcome(mean_loss, self._point.objective, is_stuck=there is None)

    def state(self) -> dict[str, Array]:
        return {f"{n}.{i}": pair[i] for n, pair in enumerate(self._pairs) for i in (0, 1)}

    def restore(self, state: dict[str, Array]) -> None:
        if all(self._team.gather(all(len(v) == len(self._read()) for v in state.values()))):
            self._pairs.extend((state[f"{n}.0"], state[f"{n}.1"]) for n in range(len(state) // 2))

    def _search(self, here: Point) -> Point | None:
        """A point that meets both conditions, else the best that meets the first, else None."""
        recipe, rows, direction = self._recipe, self._problem.rows, self._direction(here.gradient)
        slope = self._dot(here.gradient, direction)
        step = recipe.step if self._pairs else recipe.first_step or rows.rows / max(rows.entries, 1)
        short, long, best = 0.0, math.inf, None
        for _ in range(recipe.trials if slope < 0 else 0):
            there = self._evaluate(here.x + np.float32(step) * direction)
            if not there.objective <= here.objective + recipe.c1 * step * slope:
                long = step
            elif self._dot(there.gradient, direction) < recipe.c2 * slope:
                short, best = step, there if not best or there.objective < best.objective else best
            else:
                return there
            step = (
                short + recipe.shrink * (long - short) if long < math.inf else step / recipe.shrink
            )
        return best

    def _direction(self, gradient: Array) -> Array:
        direction, shares = -gradient, []
        curvatures = [self._dot(move, change) for move, change in self._pairs]
        for (move, change), curvature in zip(reversed(self._pairs), curvatures[::-1], strict=True):
            shares.append(self._dot(move, direction) / (curvature + _TINY))
            _add_multiple(direction, -shares[-1], change)
        if self._pairs:
            change = self._pairs[-1][1]
            direction *= np.float32(curvatures[-1] / (self._dot(change, change) + _TINY))
        for (move, change), curvature in zip(self._pairs, curvatures, strict=True):
            back = self._dot(change, direction) / (curvature + _TINY)
            _add_multiple(direction, shares.pop() - back, move)
        return np.clip(direction, -_LONGEST_MOVE, _LONGEST_MOVE, out=direction)

    def _evaluate(self, x: Array) -> Point:
        problem, recipe, engine = self._problem, self._recipe, self._engine
        self._write(x)
        gradient, loss = np.zeros_like(x), 0.0
        away = x - self._anchor[0] if self._anchor else x
        slopes, at_x = self._parts(gradient), self._parts(away)
        for rows in self._team.in_step(problem.data.windows("train"), no_rows(engine.key)):
            loss += engine.add_gradient(rows, problem.objective, slopes)
        if recipe.gamma != 1:
            gradient[:] = np.sign(gradient) * np.abs(gradient) ** recipe.gamma
        penalty = 0.0
        for weights, slope, l2 in ((at_x.w, slopes.w, recipe.l2), (at_x.V, slopes.V, recipe.v_l2)):
            _add_multiple(slope.ravel(), l2, weights.ravel())
            penalty += l2 / 2 * _dot(weights.ravel(), weights.ravel())
        if self._anchor:
            gradient += (pull := self._anchor[1] * away)
            penalty += self._own_dot(pull, away) / 2
        slopes.w[self._rare] = 0
        slopes.intercept[:] *= recipe.intercept
        loss, penalty = self._team.total([loss, penalty]).tolist()
        return Point(x, loss, loss + penalty, gradient)

    def _dot(self, a: Array, b: Array) -> float:
        return float(self._team.total(self._own_dot(a, b)))

    def _own_dot(self, a: Array, b: Array) -> float:
        first = int(self._team.rank > 0)  # every worker has the intercept
        return _dot(a[first:], b[first:])

    def _as_vectors(self, anchor: Parameters) -> tuple[Array, Array]:
        """Its weights and its curvatures. Factors that it lacks have 0 for both."""
        model, width = self._model.parameters, self._model.width
        factors = np.zeros((model.used[0], 2 * width), np.float32)
        holders = np.flatnonzero(anchor.cells["row"] > 0)
        factors[model.cells["row"][holders]] = anchor.factors[anchor.cells["row"][holders]]
        weights, curvatures = (
            np.concatenate([anchor.intercept[name], anchor.cells[name], half.ravel()])
            for name, half in (("w", factors[:, :width]), ("root", factors[:, width:]))
        )
        return weights, curvatures

    def _parts(self, vector: Array) -> BatchWeights:
        model = self._model.parameters
        intercept, w, V = np.split(vector, [1, 1 + len(model.cells)])
        return BatchWeights(intercept, w, np.empty(0, np.uint32), V.reshape(self._factors().shape))

    def _factors(self) -> Array:
        model = self._model.parameters
        return model.factors[: model.used[0], : self._model.width]

    def _read(self) -> Array:
        model = self._model.parameters
        return np.concatenate([model.intercept["w"], model.cells["w"], self._factors().ravel()])

    def _write(self, x: Array) -> None:
        model, parts = self._model.parameters, self._parts(x)
        model.intercept["w"], model.cells["w"] = parts.intercept, parts.w
        self._factors()[:] = parts.V


@kernel
def _dot(a: Array, b: Array) -> float:
    """In float64, with four sums that the processor can work on at once."""
    s0 = s1 = s2 = s3 = 0.0
    whole = len(a) - len(a) % 4
    for i in range(0, whole, 4):
        s0, s1 = s0 + np.float64(a[i]) * b[i], s1 + np.float64(a[i + 1]) * b[i + 1]
        s2, s3 = s2 + np.float64(a[i + 2]) * b[i + 2], s3 + np.float64(a[i + 3]) * b[i + 3]
    for i in range(whole, len(a)):
        s0 += np.float64(a[i]) * b[i]
    return float(s0 + s1 + s2 + s3)


@kernel
def _add_multiple(target: Array, factor: float, vector: Array) -> None:
    for i in range(len(target)):
        target[i] += np.float32(factor) * vector[i]
