"""Minibatches: FTRL on w, AdaGrad on V."""

import math
from collections.abc import Iterator

import numpy as np

from looseknit.fm.engine import Pace
from looseknit.fm.kernels import updates
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.recipe import Recipe
from looseknit.fm.rows import Rows, no_rows
from looseknit.fm.solvers.base import Outcome, Pause, Problem, Solver

_LEAST_BETA = 1e-20  # 0 would divide 0 by 0
_SMALLEST_BATCH, _FEWEST_STEPS = 8, 16


def rule_of(recipe: Recipe) -> updates.Rule:
    beta, v_beta = (np.float32(max(b, _LEAST_BETA)) for b in (recipe.lr_beta, recipe.v_lr_beta))
    lr, l1, l2 = map(np.float32, (recipe.lr, recipe.l1, recipe.l2))
    v_lr, v_l2 = map(np.float32, (recipe.v_lr, recipe.v_l2))
    return updates.Rule(lr, beta, l1, l2, v_lr, v_beta, v_l2, recipe.intercept, recipe.draw)


def adopt(parameters: updates.Parameters, recipe: Recipe) -> None:
    """Set FTRL's z so that it stands for the present w, which other settings arrived at."""
    for cells, l1 in ((parameters.cells, recipe.l1), (parameters.intercept, 0.0)):
        w = cells["w"]
        standing = w * (recipe.lr_beta + cells["root"]) / recipe.lr + np.sign(w) * l1
        cells["z"] = np.where(w != 0, standing, np.clip(cells["z"], -l1, l1))


class Sgd(Solver):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._rule = rule_of(self._recipe)
        # Dropping negatives raises the odds by a known factor, which the model need not learn.
        offset = problem.objective.offset - math.log(self._recipe.keep_negatives)
        self._objective = problem.objective._replace(offset=offset)
        self._sums = np.zeros(3)
        """This worker's rows, weight and loss, so far in the epoch."""
        self._model.give_factors(self._recipe.draw, even_at_zero=False)

    def epoch(self, number: int, pause: Pause) -> Outcome:
        engine, recipe, tally = self._engine, self._recipe, self._problem.rows
        expected = tally.positive_rows + (tally.rows - tally.positive_rows) * recipe.keep_negatives
        nothing = no_rows(engine.key), np.empty(0, np.int64), Pace(1, 1)
        for rows, order, pace in self._team.in_step(self._stretches(number), nothing):
            loss = engine.train(rows, order, pace, self._objective, self._rule)
            weight = rows.weights[order].sum(dtype=np.float64) if len(rows.weights) else len(order)
            self._sums += (len(order), weight, loss)
            done, _, loss = self._team.total(self._sums)
            if not math.isfinite(loss):
                break
            pause(min(done / expected, 1.0))
        (_, weight, loss), self._sums = self._team.total(self._sums), np.zeros(3)
        return Outcome(float(loss / weight) if weight else 0.0, float(loss))

    def state(self) -> dict[str, Array]:
        return {"sums": self._sums}

    def restore(self, state: dict[str, Array]) -> None:
        self._sums = state["sums"].copy()

    def _stretches(self, epoch: int) -> Iterator[tuple[Rows, Array, Pace]]:
        """What is left of the epoch."""
        recipe, done, passed = self._recipe, int(self._sums[0]), 0
        random = np.random.default_rng([recipe.seed, epoch, self._team.rank])
        for rows in self._problem.data.windows("train", random if recipe.shuffle else None):
            order = np.arange(rows.size) if recipe.shuffle else self._engine.input_order(rows)
            if recipe.keep_negatives < 1:
                drawn = random.random(rows.size) < recipe.keep_negatives
                order = order[((rows.labels > 0) | drawn)[order]]
            if recipe.shuffle:
                order = self._engine.shuffled(rows, order, random)
            while done < passed + len(order):
                pace = self._pace(epoch, done, len(order))
                stretch = order[done - passed :][: pace.stretch]
                yield rows, stretch, pace
                done += len(stretch)
            passed += len(order)

    def _pace(self, epoch: int, done: int, window: int) -> Pace:
        """Batches start small.

        Frequent features all move at once. Until their rates have fallen, a large or stale batch
        overshoots, and the swings inflate AdaGrad's sums, which holds the factors back for good.
        """
        engine, recipe, workers = self._engine, self._recipe, self._team.size
        seen = epoch * self._problem.rows.rows + done * workers
        if recipe.batch_growth:
            safe = recipe.batch_growth * math.sqrt(seen) / engine.batches_at_once
            if (size := max(int(safe), _SMALLEST_BATCH)) < recipe.batch_size:
                steps = max(seen // (2 * workers * size), _FEWEST_STEPS)
                return Pace(size, min(size * steps, engine.stretch(size, window, seen)))
        return Pace(recipe.batch_size, engine.stretch(recipe.batch_size, window, seen))
