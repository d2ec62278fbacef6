"""Every number that training uses: the user's options, and defaults that suit the data."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from looseknit.errors import UsageError
from looseknit.fm.data.tally import RowTally
from looseknit.fm.kernels.gradients import Objective
from looseknit.fm.kernels.updates import Draw
from looseknit.fm.settings import LearningSettings, Loss, Solver

DEFAULT_DIM = 16
DEFAULT_VAL_SHARE = 0.1

_LARGEST_BATCH = 1024
"""Larger ones leave the processor's cache."""
_PENALTIES = ("l1", "l2", "v_l2")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Names that are not options are set only by `looseknit difacto`."""

    solver: Solver
    loss: Loss
    dim: int
    seed: int
    epochs: int
    early_stopping: int
    intercept: bool = True
    shuffle: bool = True
    batch_size: int = 1
    batch_growth: float | None = None
    """Rows that miss each other's updates are at most this times the root of the rows seen."""
    keep_negatives: float = 1.0
    min_count: int = 1
    lr: float = 1.0
    l1: float = 0.0
    l2: float = 0.0
    v_lr: float = 1.0
    v_l2: float = 0.0
    v_init: float = 0.01
    v_threshold: int = 0
    weight_unit: float | None = None
    """Row weights are divided by it, so that the defaults suit weights of any size. It is None
    under DiFacto's keys, and in checkpoints of format 1."""
    penalty_unit: float = 1.0
    """So are the penalties that the user gave: it is the first training's `weight_unit`."""

    scale_values: bool = True
    clip: float | None = None
    min_epochs: int = 0
    """The next two rules apply after so many."""
    least_change: float = 0.0
    """Stop when the objective changes by less than this share."""
    least_auc_gain: float | None = None

    lr_beta: float = 1.0
    v_lr_beta: float = 1.0

    pairs: int = 10
    first_step: float = 0.0
    """0 is the rows over the entries."""
    step: float = 1.0
    shrink: float = 0.5
    c1: float = 1e-4
    c2: float = 0.9
    trials: int = 20
    gamma: float = 1.0

    block_ratio: float = 4.0
    group_bits: int = 0

    @property
    def draw(self) -> Draw:
        return Draw(np.uint64(self.seed), float(self.v_init), self.dim)


def dim_of(settings: LearningSettings) -> int:
    return 0 if settings.solver == "bcd" else DEFAULT_DIM if settings.dim is None else settings.dim


def choose_recipe(
    settings: LearningSettings,
    rows: RowTally,
    workers: int = 1,
    penalty_unit: float = 1.0,
    **overrides: Any,
) -> Recipe:
    """`rows` are all that the model will have learnt from."""
    loss = settings.loss or ("squared" if rows.other_labels else "logistic")
    if settings.keep_negatives is not None and loss != "logistic":
        raise UsageError("--keep-negatives has no effect without --loss logistic.")
    chosen = _defaults(settings.solver, loss, rows, workers)
    given = settings.model_dump(exclude_none=True, exclude={"val_share"})
    chosen |= given | {name: given[name] / penalty_unit for name in _PENALTIES if name in given}
    if settings.batch_size:
        chosen.pop("batch_growth", None)
    chosen |= {"loss": loss, "dim": dim_of(settings), "penalty_unit": penalty_unit}
    return Recipe(**chosen | overrides)


def choose_objective(recipe: Recipe, rows: RowTally) -> Objective:
    """Training starts from the best constant, and sees labels of variance 1."""
    if recipe.loss == "squared":
        offset = rows.mean if recipe.intercept else 0.0
        return Objective(False, offset, math.sqrt(rows.variance + (rows.mean - offset) ** 2) or 1.0)
    positive, negative = rows.positive_weight, rows.weight - rows.positive_weight
    balanced = not recipe.intercept or rows.positive_rows in (0, rows.rows) or negative <= 0
    offset = 0.0 if balanced else math.log(positive / negative)
    return Objective(True, offset, clip=recipe.clip or math.inf)


def _defaults(solver: Solver, loss: Loss, rows: RowTally, workers: int) -> dict[str, Any]:
    """Chosen on validation rows of clicks, census data and ratings."""
    logistic, v_threshold = loss == "logistic", min(max(rows.rows // 10_000, 10), 100)
    width = max(rows.entries / rows.rows, 1)
    if solver == "bcd":
        return dict(epochs=100, early_stopping=5, lr=0.9, l1=2.0, least_change=1e-6)
    if solver == "lbfgs":
        # Narrow rows have few pairs to overfit, and a strong penalty holds their factors at 0.
        v_l2 = float(min(max(round(3 * width), 10), 100)) if logistic else 15.0
        penalties = dict(l2=10.0, v_l2=v_l2, v_threshold=v_threshold)
        return dict(epochs=100, early_stopping=10, least_change=1e-6, min_epochs=10, **penalties)
    return dict(
        epochs=30,
        early_stopping=2,
        batch_size=min(math.ceil(max(rows.entries, 1) / (4000 * workers)), _LARGEST_BATCH),
        batch_growth=400 / width,
        lr=0.05,
        l1=0.1,
        # A step of the factors moves a row's margin in proportion to its entries.
        v_lr=min(max(0.4 / width, 0.005), 0.1),
        v_l2=0.02 if logistic else 0.075,
        v_threshold=v_threshold,
    )
