"""A round: a worker trains on a copy of the features that its rows have, and owners merge changes.

Each of n workers sees one row in n, so it trains at n times the rate, and 1/n of its change counts.
Summing whole changes would overshoot n times wherever each worker reaches the optimum by itself.
A change travels as the one gradient that would have made it, with the sum of squared gradients.
"""

from typing import Any, NamedTuple

import numpy as np

from looseknit.fm.kernels.compiling import Array, at, inlined, kernel
from looseknit.fm.kernels.lanes import LANES, load, pair, root, spread, store, unpair
from looseknit.fm.kernels.memory import prefetch
from looseknit.fm.kernels.updates import AHEAD, Parameters, Rule, give_if_due, weight_of


class FeatureStates(NamedTuple):
    """The optimizer's state for some features, or its change, laid out to be sent.

    Each number is a `pair` with its root. Owners keep all the bits, and are sent only changes.
    """

    linear: Array
    """FTRL's z, for the intercept and then for each feature."""
    has_factors: Array
    factors: Array
    """V, for those features that have it, in order."""


@kernel
def read_states(model: Parameters, slots: Array, out: FeatureStates, rows: Array) -> int:
    """Returns how many have factors. `rows` is room for a number each."""
    cells, last, count, width = model.cells, len(slots) - 1, 0, out.factors.shape[1]
    out.linear[0] = pair(model.intercept[0].z, model.intercept[0].root)
    for i in range(len(slots)):
        prefetch(cells, slots[at(min(i + AHEAD, last))], 0)
        cell = cells[slots[i]]
        out.linear[at(1 + i)] = pair(cell.z, cell.root)
        out.has_factors[i], rows[at(count)] = cell.row > 0, cell.row
        count += int(cell.row > 0)
    for i in range(count):
        _prefetch_factors(model.factors, rows[at(min(i + AHEAD, count - 1))])
        for lane in range(0, width, LANES):
            v, roots = (
                load(model.factors, rows[i], lane),
                load(model.factors, rows[i], width + lane),
            )
            store(out.factors, i, lane, pair(v, roots))
    return count


@kernel
def write_states(states: FeatureStates, share: Any, rule: Rule, copy: Parameters) -> None:
    """Into a worker's copy, which is trained by `rule`, and has that `share` of the rows."""
    first = used = copy.used[0]
    _write_cell(copy.intercept[0], states.linear[0], share, rule, np.float32(0))
    for i in range(len(copy.cells)):
        cell, has_factors = copy.cells[i], np.int32(states.has_factors[i])
        _write_cell(cell, states.linear[at(1 + i)], share, rule, rule.l1)
        cell.row = used * has_factors
        used += has_factors
    for row in range(first, used):
        for lane in range(0, states.factors.shape[1], LANES):
            v, roots = unpair(load(states.factors, row - first, lane))
            store(copy.factors, row, lane, v)
            store(copy.factors, row, states.factors.shape[1] + lane, roots)
    copy.used[0] = used


@kernel
def subtract(trained: Parameters, rule: Rule, start: Parameters) -> None:
    """Turns `start` into the change from it: gradients for z and V, and their squares for roots."""
    _subtract_cell(trained.intercept[0], rule, start.intercept[0])
    for slot in range(len(trained.cells)):
        _subtract_cell(trained.cells[slot], rule, start.cells[slot])
    width = trained.factors.shape[1] // 2
    for row in range(1, trained.used[0]):
        for lane in range(0, width, LANES):
            before = load(start.factors, row, width + lane)
            after = load(trained.factors, row, width + lane)
            fall = load(start.factors, row, lane) - load(trained.factors, row, lane)
            store(
                start.factors, row, lane, fall * (after + spread(rule.v_beta)) / spread(rule.v_lr)
            )
            store(start.factors, row, width + lane, (after - before) * (after + before))


@kernel
def merge(
    change: FeatureStates, slots: Array, share: Any, rule: Rule, model: Parameters, rows: Array
) -> None:
    """One step of `rule`, by that `share` of the gradients. `rows` is room for a number each."""
    cells, last, count = model.cells, len(slots) - 1, 0
    if rule.intercept:
        _merge_cell(change.linear[0], share, rule, np.float32(0), model.intercept[0])
    for i in range(len(slots)):
        prefetch(cells, slots[at(min(i + AHEAD, last))], 0)
        cell = cells[slots[i]]
        _merge_cell(change.linear[at(1 + i)], share, rule, rule.l1, cell)
        rows[at(count)] = cell.row
        count += int(change.has_factors[i])
        give_if_due(model, slots[i], rule.draw)
    factors, width = model.factors, model.factors.shape[1] // 2
    for i in range(count):
        _prefetch_factors(factors, rows[at(min(i + AHEAD, count - 1))])
        for lane in range(0, width, LANES):
            before = load(factors, rows[i], width + lane)
            slopes, squares = unpair(load(change.factors, i, lane))
            after, step = root(before * before + squares), spread(share * rule.v_lr) * slopes
            v = load(factors, rows[i], lane) - step / (after + spread(rule.v_beta))
            store(factors, rows[i], lane, v)
            store(factors, rows[i], width + lane, after)


@inlined
def _write_cell(cell: Any, state: Any, share: Any, rule: Rule, l1: Any) -> None:
    z, cell.root = unpair(state)
    cell.z = share * z
    cell.w = weight_of(cell.z, cell.root, rule, l1)


@inlined
def _subtract_cell(trained: Any, rule: Rule, start: Any) -> None:
    growth = trained.root - start.root
    start.z = start.z - trained.z + growth * start.w / rule.lr
    start.root = growth * (trained.root + start.root)


@inlined
def _merge_cell(change: Any, share: Any, rule: Rule, l1: Any, cell: Any) -> None:
    slope, squares = unpair(change)
    after = np.sqrt(cell.root * cell.root + squares)
    z = cell.z - share * slope + (after - cell.root) * cell.w / rule.lr
    cell.w, cell.z, cell.root = weight_of(z, after, rule, l1), z, after


@inlined
def _prefetch_factors(factors: Array, row: int) -> None:
    prefetch(factors, row, 0)
    prefetch(factors, row, 2 * factors.shape[1])
