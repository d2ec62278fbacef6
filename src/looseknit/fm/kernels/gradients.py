"""The factorization machine, and its gradient.

f = b + sum(w_i x_i) + (|s|^2 - sum(x_i^2 |v_i|^2)) / 2,  where s = sum(x_i v_i)
df/dw_i = x_i,  df/dv_i = x_i (s - x_i v_i)
"""

import math
from typing import Any, NamedTuple

import numpy as np

from looseknit.fm.kernels.compiling import Array, at, inlined, kernel, one_or
from looseknit.fm.kernels.lanes import LANES, aligned, load, spread, store, total
from looseknit.fm.rows import Rows


class BatchWeights(NamedTuple):
    """The weights of a batch's features, or their gradient."""

    intercept: Array
    w: Array
    row: Array
    """Each feature's row of `V`. Those with no factors share row 0, which spares a branch."""
    V: Array


class Objective(NamedTuple):
    """A prediction is `offset + scale * f`, so that f is of order 1 whatever the labels are."""

    logistic: bool
    offset: float = 0.0
    scale: float = 1.0
    clip: float = math.inf
    """Bounds the logistic margin."""


def new_weights(features: int, width: int) -> BatchWeights:
    w, row = np.empty(features, np.float32), np.empty(features, np.uint32)
    V = aligned(features + 1, width, np.empty)
    V[0] = 0
    return BatchWeights(np.zeros(1, np.float32), w, row, V)


@kernel
def forward(rows: Rows, weights: BatchWeights, sums: Array, out: Array) -> None:
    """f for the first `len(out)` rows. `sums` is room for one row of V."""
    for row in range(len(out)):
        out[row] = _margin(rows, row, weights, sums)


@kernel
def backward(
    rows: Rows, weights: BatchWeights, objective: Objective, sums: Array, gradient: BatchWeights
) -> float:
    """Adds the gradient of the summed loss, and returns that loss."""
    loss, slopes = 0.0, 0.0
    for row in range(len(rows.labels)):
        margin = _margin(rows, row, weights, sums)
        row_loss, slope, _ = derivatives(objective, margin, rows.labels[row])
        weight = one_or(rows.weights, row)
        loss, slopes = loss + weight * row_loss, slopes + weight * slope
        _add_gradient(rows, row, np.float32(weight * slope), weights, sums, gradient)
    gradient.intercept[0] += slopes
    return loss


@inlined
def derivatives(objective: Objective, f: float, label: float) -> tuple[float, float, float]:
    """A row's loss, and its first and second derivative by f."""
    if not objective.logistic:
        residual = f - (label - objective.offset) / objective.scale
        return residual * residual / 2, residual, 1.0
    sign = 1.0 if label > 0 else -1.0
    agreement = sign * (f + objective.offset)
    if abs(agreement) > objective.clip:
        agreement = math.copysign(objective.clip, agreement)
    odds = math.exp(-abs(agreement))
    miss = (odds if agreement > 0 else 1.0) / (1 + odds)
    loss = math.log(1 + odds) + (abs(agreement) - agreement) / 2
    return loss, -sign * miss, miss * (1 - miss)


@inlined
def _margin(rows: Rows, row: int, weights: BatchWeights, sums: Array) -> Any:
    entries = range(rows.starts[row], rows.starts[row + 1])
    # With factors, w shares their loop over the entries, which is quicker than one of its own.
    linear, pairs = weights.intercept[0], spread(0)
    if not weights.V.shape[1]:
        for entry in entries:
            linear += weights.w[rows.keys[at(entry)]] * one_or(rows.values, entry)
    for lane in range(0, weights.V.shape[1], LANES):
        linear, s, squares = weights.intercept[0], spread(0), spread(0)
        for entry in entries:
            key, x = rows.keys[at(entry)], one_or(rows.values, entry)
            linear += weights.w[key] * x
            term = load(weights.V, weights.row[key], lane) * spread(x)
            s += term
            squares += term * term
        store(sums, 0, lane, s)
        pairs += s * s - squares
    return linear + np.float32(0.5) * total(pairs)


@inlined
def _add_gradient(
    rows: Rows, row: int, slope: Any, weights: BatchWeights, sums: Array, gradient: BatchWeights
) -> None:
    entries = range(rows.starts[row], rows.starts[row + 1])
    if not weights.V.shape[1]:
        for entry in entries:
            gradient.w[rows.keys[at(entry)]] += slope * one_or(rows.values, entry)
    for lane in range(0, weights.V.shape[1], LANES):
        s = load(sums, 0, lane)
        for entry in entries:
            key, x = rows.keys[at(entry)], one_or(rows.values, entry)
            place = weights.row[key]
            if lane == 0:
                gradient.w[key] += slope * x
            others = s - spread(x) * load(weights.V, place, lane)
            so_far = load(gradient.V, place, lane)
            store(gradient.V, place, lane, so_far + spread(slope * x) * others)
