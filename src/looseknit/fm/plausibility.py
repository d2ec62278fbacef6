"""How far the labels of an update are from what the model expects of their rows.

Each measure is a squared distance, in standard errors, beyond what drift explains. Dividing the
rows' weights by it leaves them the pull of a few rows, however many and however wrong they are.
"""

import logging
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from looseknit.fm.rows import no_rows
from looseknit.fm.scores import outputs_of, probabilities
from looseknit.fm.solvers.base import Problem

log = logging.getLogger(__name__)

_DRIFT = 2.0
"""A rate or an amount may honestly change by this factor."""
_LEAST_SHIFT = 0.5
"""Amounts near 0 may honestly move by so many standard deviations."""
_LEAST_SLOPE = 0.25
"""Of labels against predictions. It is 1 for a model that has not overfitted."""
_BY_CHANCE = 2.0
"""Standard errors."""


class _Means(NamedTuple):
    """Over the rows. Amounts are in standard deviations of the first training's labels."""

    label: float
    prediction: float
    label_square: float
    prediction_square: float
    product: float
    label_size: float
    prediction_size: float
    error_size: float


def discounted_if_implausible(problem: Problem, earlier_rows: int) -> Problem:
    """At their full weight, such rows would pull every prediction towards their labels."""
    distance, reason = _greatest_distance(problem)
    # What a model of few rows expects is itself unsure.
    evidence = problem.rows.weight / (1 + problem.rows.rows / max(earlier_rows, 1))
    if (excess := distance * evidence) <= 1:
        return problem
    log.warning(
        "The labels %s, so these %s rows count as %.0f. Check for labels that are late, "
        "picked or in other units. If the change is real, train anew on recent rows.",
        *(reason, f"{problem.rows.rows:,}", max(problem.rows.rows / excess, 1)),
    )
    recipe = replace(problem.recipe, weight_unit=(problem.recipe.weight_unit or 1) * excess)
    return replace(problem.with_weights_over(excess), recipe=recipe)


def _greatest_distance(problem: Problem) -> tuple[float, str]:
    """For one row, with what it says of the labels."""
    mean, objective = _means(problem), problem.objective
    label_spread = math.sqrt(max(mean.label_square - mean.label**2, 0))
    spread = math.sqrt(max(mean.prediction_square - mean.prediction**2, 0))
    covariance = mean.product - mean.label * mean.prediction
    lacking = max(_LEAST_SLOPE * spread**2 - covariance, 0)
    unrelated = lacking / (label_spread * spread) if min(label_spread, spread) > 1e-6 else 0
    level = (
        f"average {mean.label * objective.scale:.3g} "
        f"where the model expects {mean.prediction * objective.scale:.3g}"
    )
    of_a_row = [((unrelated / _BY_CHANCE) ** 2, "do not follow the model's predictions")]
    if objective.logistic:
        for rates in ((mean.label, mean.prediction), (1 - mean.label, 1 - mean.prediction)):
            of_a_row.append((_beyond_drift(max(rates), min(rates)), level))
    else:
        shift, usual = abs(mean.label - mean.prediction), mean.prediction_size / _DRIFT
        of_a_row += [
            (_beyond_drift(mean.prediction_size, mean.label_size), level),
            (_beyond_drift(shift, max(usual, _LEAST_SHIFT / _DRIFT)), level),
            (_beyond_drift(spread, label_spread), "vary far less than the model expects"),
            (_beyond_drift(mean.error_size, max(usual, 1)), "are far from the model's predictions"),
        ]
    return max(of_a_row)


def _beyond_drift(larger: float, smaller: float) -> float:
    gap = larger / _DRIFT - max(smaller, 0)
    return gap**2 / larger if gap > 0 else 0.0


def _means(problem: Problem) -> _Means:
    engine, objective = problem.engine, problem.objective
    sums, weight = np.zeros(len(_Means._fields)), 0.0
    for rows in engine.team.in_step(problem.data.windows("train"), no_rows(engine.key)):
        outputs = outputs_of(engine.margins(rows), objective)
        if objective.logistic:
            y, p = (rows.labels > 0).astype(np.float64), probabilities(outputs)
        else:
            y, p = rows.labels.astype(np.float64) / objective.scale, outputs / objective.scale
        weights = rows.all_weights()
        terms = y, p, y * y, p * p, y * p, np.abs(y), np.abs(p), np.abs(y - p)
        sums += [np.sum(weights * term) for term in terms]
        weight += float(np.sum(weights, dtype=np.float64))
    return _Means(*(engine.team.total(sums) / engine.team.total(weight)).tolist())
