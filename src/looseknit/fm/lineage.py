"""Setting up the problem to solve: afresh, or going on from earlier training."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from looseknit.fm.centres import widen_centres
from looseknit.fm.data.dataset import Dataset
from looseknit.fm.data.loading import Facts
from looseknit.fm.data.tally import RowTally
from looseknit.fm.engine import Engine
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.gradients import Objective
from looseknit.fm.model import Model
from looseknit.fm.recipe import Recipe, choose_objective
from looseknit.fm.scores import probabilities
from looseknit.fm.solvers.base import Problem
from looseknit.fm.solvers.sgd import adopt

_EPOCHS_OF_SGD = 4
"""A model from a batch solver is as settled as after about so many."""


@dataclass(frozen=True)
class Lineage:
    """What all training of a model so far has fixed."""

    recipe: Recipe
    offset: float
    scale: float
    counted: frozenset[int]
    """Digests of the data in the features' counts, so that none is counted twice."""
    rows: RowTally = field(default_factory=RowTally)
    """Of all that data, which the defaults suit."""
    openings: frozenset[int] = frozenset()
    """Digests of the first rows of its files."""
    is_update: bool = False
    """Whether the model had learnt from rows that its last training lacked."""
    passes: int = 1
    """Of sgd over the rows of an update, if there are none to validate on."""
    val_share: float | None = None
    """The option, as it was last given."""
    sets_aside: bool = True
    """Whether the last training could keep rows back to validate on."""

    @property
    def objective(self) -> Objective:
        return Objective(self.recipe.loss == "logistic", self.offset, self.scale)

    def has_met(self, facts: Facts) -> bool:
        """Whether some of these rows have been trained on."""
        return facts.train_digest in self.counted or bool(self.openings & facts.opening_digests)


def tally_with(facts: Facts, before: Lineage | None) -> RowTally:
    """Of all rows that a model has learnt from, once it has these."""
    if before and facts.train_digest in before.counted:
        return before.rows
    return before.rows + facts.train if before else facts.train


def set_up(
    engine: Engine, data: Dataset, facts: Facts, recipe: Recipe, before: Lineage | None
) -> tuple[Problem, Lineage]:
    """`facts` are of all workers' rows."""
    model, objective = engine.model, choose_objective(recipe, facts.train)
    counted = before.counted if before else frozenset()
    if before:
        objective = objective._replace(offset=before.offset, scale=before.scale)
        if recipe.solver == "sgd" and before.recipe.solver != "sgd":
            _estimate_gradient_sums(model, objective, before.rows.rows)
        model.widen(widen_centres(model.centres, data.moments), before.recipe.l1)
    model.settle(recipe.v_threshold, facts.train_digest not in counted, recipe.scale_values)
    if before and recipe.solver == "sgd" and _ftrl_of(recipe) != _ftrl_of(before.recipe):
        adopt(model.parameters, recipe)
    lineage = replace(
        before or Lineage(recipe, objective.offset, objective.scale, counted),
        recipe=recipe,
        counted=counted | {facts.train_digest},
        rows=tally_with(facts, before),
        openings=(before.openings if before else frozenset()) | facts.opening_digests,
    )
    problem = Problem(engine, data, facts.train, recipe, objective)
    return problem.with_weights_over(recipe.weight_unit or 1), lineage


def in_weights_of(unit: float, model: Model, lineage: Lineage) -> Lineage:
    """For a model that was trained with no `weight_unit`. This changes its optimizer's sums."""
    now, recipe = model.parameters, lineage.recipe
    for cells in (now.intercept, now.cells):
        cells["z"] /= unit
        cells["root"] /= unit
    now.factors[:, model.width :] /= unit
    recipe = replace(recipe, l1=recipe.l1 / unit, lr_beta=recipe.lr_beta / unit)
    return replace(lineage, recipe=replace(recipe, weight_unit=unit, penalty_unit=unit))


def _estimate_gradient_sums(model: Model, objective: Objective, rows: int) -> None:
    """The batch solvers keep no sums of squared gradients, and sgd's rates fall with those."""
    now, chance = model.parameters, probabilities(np.array(objective.offset))
    a_row = chance * (1 - chance) if objective.logistic else 1.0
    roots: Array = np.sqrt(_EPOCHS_OF_SGD * a_row * model.counts[: len(now.cells)])
    now.cells["root"] = np.maximum(now.cells["root"], roots)
    now.intercept["root"] = math.sqrt(_EPOCHS_OF_SGD * a_row * rows)
    holders = np.flatnonzero(now.cells["row"] > 0)
    now.factors[now.cells["row"][holders], model.width :] = roots[holders, None]


def _ftrl_of(recipe: Recipe) -> tuple[str, float, float, float]:
    return recipe.solver, recipe.lr, recipe.lr_beta, recipe.l1
