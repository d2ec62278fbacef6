"""What workers send each other: which features they need, and those features' numbers.

A request is ids. Weights and gradients are float32, as a matrix of one row: the intercept, each
feature's w, a byte for each to say if it has factors, and then those, without padding.
"""

from typing import Any

import numpy as np

from looseknit.fm.kernels.compiling import Array, at, inlined, kernel
from looseknit.fm.kernels.gradients import BatchWeights
from looseknit.fm.kernels.lanes import LANES, load, spread, store
from looseknit.fm.kernels.mixing import mix


def longest_message(features: int, dim: int) -> int:
    return int(_factors_start.py_func(features)) + (features + 1) * dim


@inlined
def _factors_start(features: int) -> int:
    return 1 + features + (features + 3) // 4


@inlined
def owner_of(id: Any, workers: int) -> Any:
    return (mix(id) >> np.uint64(32)) * np.uint64(workers) >> np.uint64(32)


@kernel
def find_owners(ids: Array, workers: int, out: Array) -> None:
    for i in range(len(ids)):
        out[i] = owner_of(ids[i], workers)


@kernel
def write_requests(ids: Array, owners: Array, ends: Array, requests: Array, places: Array) -> None:
    """One for each worker, end to end. `places` is in line with them, and leads back to `ids`."""
    find_owners(ids, len(ends), owners)
    ends[:] = 0
    for owner in owners:
        ends[owner] += 1
    start = 0
    for worker in range(len(ends)):
        ends[worker], start = start, start + ends[worker]
    for i in range(len(ids)):
        place = at(ends[owners[i]])
        requests[place], places[place] = ids[i], i
        ends[owners[i]] += 1


@kernel
def pack(weights: BatchWeights, places: Array, dim: int, message: Array) -> int:
    """Returns the message's length."""
    flags, end = message[0, 1 + len(places) :].view(np.uint8), _factors_start(len(places))
    message[0, end - 1], message[0, 0], whole = 0, weights.intercept[0], dim - dim % LANES
    for i in range(len(places)):
        message[0, at(1 + i)], row = weights.w[places[i]], weights.row[places[i]]
        for lane in range(0, whole, LANES):  # with no factors, the next feature overwrites this
            store(message, 0, end + lane, load(weights.V, row, lane))
        for j in range(whole, dim):
            message[0, at(end + j)] = weights.V[row, at(j)]
        flags[i] = row > 0
        end += dim * int(row > 0)
    return end


@kernel
def unpack(message: Array, places: Array, dim: int, weights: BatchWeights, rows: int) -> int:
    """Factors go into `weights.V` from row `rows` on. Returns how many rows are then in use."""
    flags, position = message[0, 1 + len(places) :].view(np.uint8), _factors_start(len(places))
    weights.intercept[0] = message[0, 0]
    first, whole = rows, dim - dim % LANES
    for i in range(len(places)):
        has_factors = int(flags[i] > 0)
        weights.w[places[i]], weights.row[places[i]] = message[0, at(1 + i)], rows * has_factors
        rows += has_factors
    for row in range(first, rows):
        for lane in range(0, whole, LANES):
            store(weights.V, row, lane, load(message, 0, position + lane))
        if whole < dim:
            store(weights.V, row, whole, spread(0))
        for j in range(whole, dim):
            weights.V[at(row), at(j)] = message[0, at(position + j)]
        position += dim
    return rows


@kernel
def add_packed(message: Array, places: Array, dim: int, gradient: BatchWeights) -> None:
    """For the answer to a message that was packed with the same `places` and `gradient.row`."""
    position, whole = _factors_start(len(places)), dim - dim % LANES
    gradient.intercept[0] += message[0, 0]
    for i in range(len(places)):
        gradient.w[places[i]] += message[0, at(1 + i)]
        row = gradient.row[places[i]]
        for lane in range(0, whole, LANES):  # nothing reads the gradient's row 0
            part = load(message, 0, position + lane)
            store(gradient.V, row, lane, load(gradient.V, row, lane) + part)
        for j in range(whole, dim):
            gradient.V[row, at(j)] += message[0, at(position + j)]
        position += dim * int(row > 0)
