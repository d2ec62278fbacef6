"""Push-sum averaging of plain tensors, with no model."""

import numpy as np
import torch
from torch import Tensor

from looseknit.cluster.group import join_group
from looseknit.cluster.limits import Limits
from looseknit.errors import UsageError
from looseknit.job.agreement import describe_tensor, require_agreement
from looseknit.strategies.base import require_at_least
from looseknit.strategies.pushsum import PushSum
from looseknit.strategies.topologies import Topology, find_topology

_MOST_ROUNDS = 10_000


def push_sum(
    tensor: Tensor,
    rounds: int | None = None,
    *,
    topology: str = "n-peer-exponential",
    peers: int = 1,
) -> Tensor:
    """This worker's estimate of the mean of every worker's `tensor` (Kempe et al., 2003).

    Workers are found as `distribute` finds them, and all must call it. Integers give a
    floating-point result.

    Args:
        tensor: this worker's values, of the same shape on all.
        rounds: how many times each worker sends. Default: enough for float32 precision.
        topology: who sends to whom in each round, as for `looseknit.strategies.SGP`.
        peers: how many workers each sends to in a round.
    """
    graphs = find_topology(topology)
    require_at_least(1, peers=peers)
    require_at_least(0, rounds=rounds or 0)
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    x = tensor.detach().flatten().to(dtype, copy=True)
    with join_group(tensor.device, Limits()) as group:
        group.barrier(None)
        group.require_all()
        call = f"{describe_tensor(tensor.contiguous())}, {rounds=}, {topology=}, {peers=}"
        require_agreement(group, {"push_sum": call})
        state = PushSum(x, group, graphs)
        for _ in range(_rounds_needed(graphs, group.founders, peers) if rounds is None else rounds):
            state.push(peers)
            state.pull()
        group.barrier(None)  # keeps links open for the slowest
        group.require_all()
    mean = (state.x / state.w).view(tensor.shape)
    return mean.to(tensor.dtype) if tensor.is_floating_point() else mean


def _rounds_needed(topology: Topology, size: int, peers: int) -> int:
    """Found by mixing random numbers here."""
    values = np.random.default_rng(0).standard_normal((size, 8))
    state = np.column_stack([values, np.ones(size)])
    for round_ in range(_MOST_ROUNDS):
        if np.abs(state[:, :-1] / state[:, -1:] - values.mean(axis=0)).max() < 1e-7:
            return round_
        graph = topology.graph(size, round_, peers)
        shares = state / np.array([[1 + len(receivers)] for receivers in graph])
        state = shares.copy()
        for sender, receivers in enumerate(graph):
            state[list(receivers)] += shares[sender]
    raise UsageError(
        f"This topology needs over {_MOST_ROUNDS:,} rounds for {size} workers. "
        "Choose an exponential one, or give `rounds`."
    )
