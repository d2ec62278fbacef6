"""Whole runs of batches on a model that is in this process."""

from typing import NamedTuple

from looseknit.fm.kernels.batches import Batch, gather, new_batch
from looseknit.fm.kernels.compiling import Array, inlined, kernel
from looseknit.fm.kernels.gradients import BatchWeights, Objective, backward, forward, new_weights
from looseknit.fm.kernels.lanes import aligned
from looseknit.fm.kernels.updates import Parameters, Rule, pull, push
from looseknit.fm.rows import Rows


class StepBuffers(NamedTuple):
    """One thread's room for a step."""

    batch: Batch
    weights: BatchWeights
    gradient: BatchWeights
    sums: Array


def new_workspace(rows: int, entries: int, width: int) -> StepBuffers:
    weights = new_weights(entries, width)
    gradient = new_weights(entries, width)._replace(row=weights.row)
    return StepBuffers(new_batch(rows, entries), weights, gradient, aligned(1, width))


@kernel
def train(
    model: Parameters,
    source: Rows,
    order: Array,
    batch_size: int,
    objective: Objective,
    rule: Rule,
    room: StepBuffers,
) -> float:
    """Returns the summed loss, each batch's from before its update."""
    loss = 0.0
    for first in range(0, len(order), batch_size):
        chosen = order[first : first + batch_size]
        batch_loss, distinct = differentiate(model, source, chosen, objective, room)
        push(model, room.batch.features[:distinct], room.gradient, rule)
        loss += batch_loss
    return loss


@kernel
def differentiate(
    model: Parameters, source: Rows, chosen: Array, objective: Objective, room: StepBuffers
) -> tuple[float, int]:
    """Leaves the gradient in `room`. Returns the loss, and how many features there are."""
    entries, distinct = gather(source, chosen, room.batch)
    factors = pull(model, room.batch.features[:distinct], room.weights)
    gradient = room.gradient
    gradient.intercept[0], gradient.w[:distinct], gradient.V[:factors] = 0, 0, 0
    rows = _filled(source, room.batch.rows, len(chosen), entries)
    return backward(rows, room.weights, objective, room.sums, gradient), distinct


@kernel
def score(model: Parameters, source: Rows, chosen: Array, room: StepBuffers, out: Array) -> None:
    entries, distinct = gather(source, chosen, room.batch)
    pull(model, room.batch.features[:distinct], room.weights)
    forward(_filled(source, room.batch.rows, len(out), entries), room.weights, room.sums, out)


@inlined
def _filled(source: Rows, rows: Rows, size: int, entries: int) -> Rows:
    values = rows.values[: entries if len(source.values) else 0]
    return Rows(rows.labels[:size], rows.weights, rows.starts, rows.keys, values)
