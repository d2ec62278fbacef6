"""What stands for earlier rows when a batch solver sees only new ones.

Near the weights that they led to, the loss of those rows is about a parabola in each weight. An
anchor is `Parameters` with those weights, and each parabola's curvature in place of the root.
"""

import numpy as np

from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.gradients import BatchWeights, Objective
from looseknit.fm.kernels.updates import Parameters
from looseknit.fm.rows import no_rows
from looseknit.fm.scores import outputs_of, probabilities
from looseknit.fm.solvers.base import Problem

_PROBES = 16
_STIFFNESS = 2.0
"""The features of a row move together, which a parabola in each weight alone understates. With
factors it is doubled. Both were chosen on validation rows of clicks and ratings."""


def anchor_of(problem: Problem, earlier_counts: Array, earlier_rows: int) -> Parameters:
    """An earlier row is taken to curve the loss as much as a new one with the same feature."""
    model = problem.engine.model
    anchor, curvature = model.snapshot(), _curvature(problem)
    earlier = np.pad(earlier_counts, (0, len(model.counts) - len(earlier_counts)))
    stiffness = _STIFFNESS * (2 if model.dim else 1)
    ratios = stiffness * earlier / np.maximum(model.counts - earlier, 1)
    anchor.intercept["root"] = curvature.intercept * stiffness * earlier_rows / problem.rows.rows
    anchor.cells["root"] = curvature.w * ratios
    holders = np.flatnonzero(anchor.cells["row"] > 0)
    rows = anchor.cells["row"][holders]
    anchor.factors[rows, model.width :] = curvature.V[rows] * ratios[holders, None]
    return anchor


def _curvature(problem: Problem) -> BatchWeights:
    """Of the rows' loss, by each weight: the mean square of gradients with a random sign a row."""
    engine, model = problem.engine, problem.engine.model
    shapes = (1,), model.counts.shape, (0,), (int(model.parameters.used[0]), model.width)
    squares = [np.zeros(shape, np.float32) for shape in shapes]
    random = np.random.default_rng([problem.recipe.seed, engine.team.rank])
    for rows in engine.team.in_step(problem.data.windows("train"), no_rows(engine.key)):
        margins = engine.margins(rows)
        bends = rows.all_weights()
        if problem.objective.logistic:
            chances = probabilities(outputs_of(margins, problem.objective))
            bends = bends * chances * (1 - chances)
        for _ in range(_PROBES):
            intercept, w, _, V = parts = [np.zeros(shape, np.float32) for shape in shapes]
            slopes = (random.choice([-1, 1], rows.size) * np.sqrt(bends)).astype(np.float32)
            # With a residual of 1 in squared loss, a row's weight is its slope.
            probe = rows._replace(labels=margins - np.float32(1), weights=slopes)
            gradient = BatchWeights(intercept, w, np.empty(0, np.uint32), V)
            engine.add_gradient(probe, Objective(logistic=False), gradient)
            for square, part in zip(squares, parts, strict=True):
                square += part * part / _PROBES
    return BatchWeights(*squares)
