"""Setting up the problem to solve: afresh, or going on from earlier training."""

from dataclasses import dataclass
from typing import Any

from looseknit.fm.data.dataset import Dataset
from looseknit.fm.data.loading import Facts
from looseknit.fm.engine import Engine
from looseknit.fm.recipe import Recipe, choose_objective
from looseknit.fm.solvers.base import Problem
from looseknit.fm.solvers.sgd import adopt


@dataclass(frozen=True)
class Lineage:
    """What all training of a model so far has fixed."""

    recipe: Recipe
    offset: float
    scale: float
    counted: frozenset[int]
    """Digests of the data in the features' counts, so that none is counted twice."""


def pose(
    engine: Engine, data: Dataset, facts: Facts, recipe: Recipe, before: Lineage | None
) -> tuple[Problem, Lineage]:
    """`facts` are of all workers' rows."""
    objective = choose_objective(recipe, facts.train)
    counted = before.counted if before else frozenset()
    is_new = facts.train_digest not in counted
    engine.model.settle(recipe.v_threshold, is_new, recipe.scale_values)
    if before:
        objective = objective._replace(offset=before.offset, scale=before.scale)
        if recipe.solver == "sgd" and _ftrl_of(recipe) != _ftrl_of(before.recipe):
            adopt(engine.model.parameters, recipe)
    lineage = Lineage(recipe, objective.offset, objective.scale, counted | {facts.train_digest})
    return Problem(engine, data, facts.train, recipe, objective), lineage


def _ftrl_of(recipe: Recipe) -> Any:
    return recipe.solver, recipe.lr, recipe.lr_beta, recipe.l1
