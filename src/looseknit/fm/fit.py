"""Epochs of a solver, with validation, early stopping and a watch for divergence."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from looseknit.errors import LooseknitError
from looseknit.fm.kernels.updates import Parameters
from looseknit.fm.rows import Rows, no_rows
from looseknit.fm.scores import Scores
from looseknit.fm.solvers.base import Outcome, Problem, Solver
from looseknit.fm.solvers.bcd import Bcd
from looseknit.fm.solvers.lbfgs import Lbfgs
from looseknit.fm.solvers.sgd import Sgd

Figures = dict[str, float]

_SOLVERS: dict[str, type[Solver]] = {"sgd": Sgd, "lbfgs": Lbfgs, "bcd": Bcd}
_SAMPLED_ROWS = 100_000
_OF_TRAINING = {"epoch", "train_loss", "objective"}
_HOPELESS = 10.0
"""A model with this many times the error of a constant has diverged."""


class FitDivergedError(LooseknitError, ValueError):
    pass


@dataclass
class FitHistory:
    earlier: int = 0
    """The epochs of the runs that this one continues."""
    epoch: int = 0
    """How many this run has completed."""
    last: Figures | None = None
    best: Figures | None = None
    """Of the model to keep."""
    unscored: Outcome | None = None
    """Of an epoch that is trained, and has yet to be validated."""
    over: bool = False

    def forget_scores(self) -> None:
        """They were of other rows."""
        self.best = self.best and {name: self.best[name] for name in _OF_TRAINING}


class Fit:
    def __init__(
        self, problem: Problem, validates: bool, history: FitHistory, best: Parameters | None = None
    ) -> None:
        self.history, self.best = history, best
        """`best` is None while the model itself is the one to keep."""
        self._problem, self._recipe, self._validates = problem, problem.recipe, validates
        self._model, self._team = problem.engine.model, problem.engine.team
        if self._keeps_best and history.best and history.best.keys() <= _OF_TRAINING:
            self._enter_the_start()
        self.solver = _SOLVERS[self._recipe.solver](problem)

    def epochs(self, pause: Callable[[float], None] = lambda share: None) -> Iterator[Figures]:
        """Afterwards the model is the best that there was."""
        history, recipe = self.history, self._recipe
        while not history.over:
            if self._keeps_best and history.best and self.best is None:
                self.best = self._model.snapshot()
            outcome = history.unscored or self.solver.epoch(history.earlier + history.epoch, pause)
            is_finite = math.isfinite(outcome.objective) and self._model.is_finite()
            if not all(self._team.gather(is_finite)):
                raise self._diverged()
            history.unscored = outcome
            figures, history.unscored = self._figures(outcome), None
            if not self._keeps_best or not history.best or _loss(figures) < _loss(history.best):
                history.best, self.best = figures, None
            history.epoch += 1
            stale = history.epoch - history.best["epoch"]
            history.over = (
                history.epoch >= recipe.epochs
                or outcome.is_stuck
                or 0 < recipe.early_stopping <= stale
                or self._has_converged(figures)
            )
            history.last = figures
            yield figures
        if self.best is not None:
            self._model.parameters = self.best

    def final_scores(self) -> Figures:
        """Of the model that is kept, whose weights can be finite and still have run away."""
        objective, rows, best = self._problem.objective, self._problem.rows, self.history.best
        assert best
        scores = best if self._validates else self._scores(self._problem.data.sample(_SAMPLED_ROWS))
        idle = math.log(2) if objective.logistic else max(rows.variance**0.5, objective.scale)
        runaway = _loss(scores) > _HOPELESS * idle and best["train_loss"] > 1
        if runaway or not math.isfinite(_loss(scores)):
            raise self._diverged()
        return scores

    @property
    def _keeps_best(self) -> bool:
        return self._validates and self._recipe.early_stopping > 0

    def _enter_the_start(self) -> None:
        """The model that training starts from is kept, unless an epoch does better."""
        assert self.history.best
        self.history.best |= self._scores(self._problem.data.windows("held"))
        self.best = self._model.snapshot()

    def _scores(self, windows: Iterator[Rows]) -> Figures:
        engine, scores = self._problem.engine, Scores(self._problem.objective)
        for rows in self._team.in_step(windows, no_rows(engine.key)):
            scores.add(rows, engine.margins(rows))
        return scores.over(self._team)

    def _figures(self, outcome: Outcome) -> Figures:
        figures = {"train_loss": outcome.mean_loss, "objective": outcome.objective}
        scores = self._scores(self._problem.data.windows("held")) if self._validates else {}
        if not all(map(math.isfinite, scores.values())):
            raise self._diverged()
        return {"epoch": self.history.epoch + 1} | figures | scores

    def _has_converged(self, now: Figures) -> bool:
        recipe, before = self._recipe, self.history.last
        if not before or self.history.epoch <= recipe.min_epochs:
            return False
        change = abs(now["objective"] - before["objective"])
        settled = change < recipe.least_change * before["objective"]
        if recipe.least_auc_gain is not None and "auc" in now:
            settled |= now["auc"] - before["auc"] < recipe.least_auc_gain
        return settled and not self._is_held_at_zero(change)

    def _is_held_at_zero(self, change: float) -> bool:
        """FTRL's sums take some epochs to outgrow l1, and its loss is from before each update."""
        if self._recipe.solver != "sgd":
            return False
        moved = bool(self._model.parameters.cells["w"].any())
        return change == 0 or not any(self._team.gather(moved))

    def _diverged(self) -> FitDivergedError:
        remedy = "Raise --l2" if self._recipe.solver == "lbfgs" else "Lower --lr"
        if self._recipe.solver == "sgd" and self._recipe.dim:
            remedy += " and --v-lr"
        return FitDivergedError(
            f"Training diverged, so there is no model. {remedy}, "
            "and check the data for huge values, labels or weights."
        )


def _loss(figures: Figures) -> float:
    return figures["logloss" if "logloss" in figures else "rmse"]
