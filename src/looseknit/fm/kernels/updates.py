"""Reading a batch's weights from the model, and updating them: FTRL on w, AdaGrad on V."""

from typing import Any, NamedTuple

import numpy as np

from looseknit.fm.kernels.compiling import Array, at, inlined, kernel
from looseknit.fm.kernels.gradients import BatchWeights
from looseknit.fm.kernels.lanes import LANES, load, root, spread, store
from looseknit.fm.kernels.memory import prefetch, swap_if, take_next
from looseknit.fm.kernels.mixing import mix, uniform

CELL = np.dtype([("w", "f4"), ("z", "f4"), ("root", "f4"), ("row", "i4")])
"""A feature's linear weight and FTRL's state. `row` is its row of factors, if that is over 0."""

WAITING = -1
"""The `row` of a frequent feature, which gets factors as soon as its w is not 0."""

AHEAD = 24


class Parameters(NamedTuple):
    intercept: Array
    """One `CELL`."""
    cells: Array
    """By slot."""
    factors: Array
    """A row is V, then AdaGrad's root of summed squares. Row 0 is nobody's."""
    used: Array
    """One int32: how many rows of `factors` are taken."""
    ids: Array
    scales: Array
    """By slot, what a feature's values are multiplied by; or `ALL_ONES`."""


class Draw(NamedTuple):
    """New factors are uniform in ±`size`. They follow from the seed and the id alone."""

    seed: np.uint64
    size: float
    dim: int


class Rule(NamedTuple):
    lr: np.float32
    beta: np.float32
    l1: np.float32
    l2: np.float32
    v_lr: np.float32
    v_beta: np.float32
    v_l2: np.float32
    intercept: bool
    draw: Draw


@kernel
def pull(model: Parameters, slots: Array, out: BatchWeights) -> int:
    """Returns how many rows of `out.V` are in use, with row 0."""
    cells, last, rows = model.cells, len(slots) - 1, 1
    out.intercept[0] = model.intercept[0].w
    for i in range(len(slots)):
        prefetch(cells, slots[at(min(i + AHEAD, last))], 0)
        out.w[i], out.row[i] = cells[slots[i]].w, max(cells[slots[i]].row, 0)
    if out.V.shape[1]:
        for i in range(len(slots)):
            prefetch(model.factors, out.row[at(min(i + AHEAD, last))], 0)
            source = out.row[i]
            out.row[i] = rows if source else 0
            for lane in range(0, out.V.shape[1], LANES):  # with no factors, this copies zeros
                store(out.V, out.row[i], lane, load(model.factors, source, lane))
            rows += int(source > 0)
    rescale(model, slots, out)
    return rows


@kernel
def push(model: Parameters, slots: Array, gradient: BatchWeights, rule: Rule) -> None:
    """One update for each feature. Threads may race here, and lose a step now and then."""
    cells, last, width = model.cells, len(slots) - 1, gradient.V.shape[1]
    rescale(model, slots, gradient)
    if rule.intercept:
        none = np.float32(0)
        _ftrl(model.intercept[0], gradient.intercept[0], rule, none, none)
    for i in range(len(slots)):
        prefetch(cells, slots[at(min(i + 2 * AHEAD, last))], 0)
        coming = at(min(i + AHEAD, last))
        prefetch(model.factors, cells[slots[coming]].row, 0)
        prefetch(model.factors, cells[slots[coming]].row, 4 * width)
        cell = cells[slots[i]]
        _ftrl(cell, gradient.w[i], rule, rule.l1, rule.l2)
        if gradient.row[i]:
            _adagrad(model.factors, cell.row, gradient.V, gradient.row[i], rule)
        else:
            give_if_due(model, slots[i], rule.draw)


@kernel
def add_up(model: Parameters, slots: Array, gradient: BatchWeights, whole: BatchWeights) -> None:
    """Add a batch's gradient to one that is laid out as the model is."""
    rescale(model, slots, gradient)
    whole.intercept[0] += gradient.intercept[0]
    for i in range(len(slots)):
        whole.w[slots[i]] += gradient.w[i]
        if gradient.row[i]:
            add_row(whole.V, model.cells[slots[i]].row, gradient.V, gradient.row[i])


@kernel
def give_factors(model: Parameters, slots: Array, draw: Draw) -> None:
    for slot in slots:
        _give_factors(model, slot, draw)


@inlined
def add_row(target: Array, to: int, source: Array, row: int) -> None:
    for lane in range(0, source.shape[1], LANES):
        store(target, to, lane, load(target, to, lane) + load(source, row, lane))


@inlined
def rescale(model: Parameters, slots: Array, weights: BatchWeights) -> None:
    """Scaling a feature's weights, and then its gradient, is scaling its values."""
    if len(model.scales):
        for i in range(len(slots)):
            scale, row = model.scales[slots[i]], weights.row[i]
            weights.w[i] *= scale
            for lane in range(0, weights.V.shape[1], LANES):
                store(weights.V, row, lane, load(weights.V, row, lane) * spread(scale))


@inlined
def weight_of(z: Any, root: Any, rule: Rule, l1: Any) -> Any:
    return (z - min(max(z, -l1), l1)) * rule.lr / (rule.beta + root)


@inlined
def give_if_due(model: Parameters, slot: int, draw: Draw) -> None:
    if model.cells[slot].row == WAITING and model.cells[slot].w != 0:
        _give_factors(model, slot, draw)


@inlined
def _ftrl(cell: Any, slope: Any, rule: Rule, l1: Any, l2: Any) -> None:
    w, before = cell.w, cell.root
    g = slope + l2 * w
    after = np.sqrt(before * before + g * g)
    z = cell.z - g + (after - before) * w / rule.lr
    cell.z, cell.root = z, after
    cell.w = weight_of(z, after, rule, l1)


@inlined
def _adagrad(factors: Array, row: int, gradients: Array, place: int, rule: Rule) -> None:
    width = gradients.shape[1]
    for lane in range(0, width, LANES):
        v, before = load(factors, row, lane), load(factors, row, width + lane)
        g = load(gradients, place, lane) + spread(rule.v_l2) * v
        after = root(before * before + g * g)
        store(factors, row, lane, v - spread(rule.v_lr) * g / (after + spread(rule.v_beta)))
        store(factors, row, width + lane, after)


@inlined
def _give_factors(model: Parameters, slot: int, draw: Draw) -> None:
    rows = model.cells["row"]
    if swap_if(rows, slot, WAITING, 0):  # one thread wins, so the reserved rows are enough
        row, stream = take_next(model.used), mix(mix(draw.seed) ^ model.ids[slot])
        for j in range(draw.dim):
            model.factors[row, j] = (2 * uniform(stream, j) - 1) * draw.size
        swap_if(rows, slot, 0, row)
