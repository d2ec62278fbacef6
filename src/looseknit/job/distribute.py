"""The one line that a user adds."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from looseknit.cluster.cluster import join_cluster
from looseknit.cluster.limits import SILENCE_SECONDS
from looseknit.errors import UsageError
from looseknit.job.agreement import describe, describe_optimizer, require_agreement, warn_of
from looseknit.job.consensus import Consensus
from looseknit.job.job import Job
from looseknit.strategies.base import Strategy
from looseknit.strategies.registry import create_strategy
from looseknit.strategies.weights import Weights


@contextmanager
def distribute(
    model: nn.Module,
    optimizer: Optimizer,
    strategy: str | Strategy = "gossip",
    *,
    settings: Mapping[str, Any] | None = None,
    timeout: float = SILENCE_SECONDS,
) -> Iterator["Job"]:
    """Train `model` together with the job's other workers, for the length of the block.

    All start from worker 0's weights, and end with the mean of the survivors'. An exception leaves
    at once, with no averaging.

        with looseknit.distribute(model, optimizer) as job:
            for x, y in loader:
                optimizer.zero_grad()
                loss_fn(job.model(x), y).backward()
                optimizer.step()

    Args:
        model: already on its device, with whatever is to stay frozen already frozen.
        optimizer: the workers mix after each of its steps.
        strategy: a name, or an object from `looseknit.strategies`.
        settings: anything else that must be the same on every worker, compared as text.
        timeout: seconds without a heartbeat after which a worker counts as lost.
    """
    if isinstance(strategy, str):
        strategy = create_strategy(strategy)
    _check_arguments(model, optimizer, strategy, timeout)
    parameters = _all_parameters(model, optimizer)
    frozen = {name: p for name, p in parameters.items() if not p.requires_grad}
    if len(frozen) == len(parameters):
        raise UsageError("The model has nothing to train: no parameter requires a gradient.")
    known = {id(parameter) for parameter in parameters.values()}
    weights = Weights(p for p in parameters.values() if p.requires_grad)

    with join_cluster(weights.scratch.device, timeout) as cluster:
        if cluster.size > 1:
            require_agreement(cluster, describe(model, parameters, strategy, settings or {}))
            warn_of(cluster, describe_optimizer(optimizer))
        consensus = Consensus(model, weights, cluster)
        consensus.start_from_first_worker()
        mixer = strategy._start(weights, cluster)
        job = Job(mixer.wrap(model), cluster, mixer, consensus)

        @torch.compiler.disable
        def after_step(*_: object) -> None:
            if cluster.size > 1:
                _require_same_parameters(optimizer, known, frozen)
            job._after_step()

        with (
            strategy._adjust(optimizer, cluster.size),
            optimizer.register_step_post_hook(after_step),
        ):
            yield job
        job._finish()


def _check_arguments(model: object, optimizer: object, strategy: object, timeout: float) -> None:
    if not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer):
        raise UsageError("distribute takes a torch.nn.Module, then one torch.optim.Optimizer.")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise UsageError("distribute replaces DistributedDataParallel. Pass the bare model.")
    if any(nn.parameter.is_lazy(p) for p in model.parameters()):
        raise UsageError("The model has lazy parameters. Run one batch through it first.")
    if not isinstance(strategy, Strategy):
        raise UsageError(f'strategy is {strategy!r}. Give a name such as "sgp", or SGP(...).')
    if not 1 <= timeout < math.inf:
        raise UsageError(f"timeout is {timeout}. Give a number of seconds, 1 or more.")


def _all_parameters(model: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    """The model's, with tied ones once, and any more that the optimizer has, such as a loss's."""
    parameters: dict[str, Tensor] = dict(model.named_parameters())
    known = {id(parameter) for parameter in parameters.values()}
    others = (p for group in optimizer.param_groups for p in group["params"] if id(p) not in known)
    return parameters | {f"{index} of the optimizer": p for index, p in enumerate(others)}


def _require_same_parameters(
    optimizer: Optimizer, known: set[int], frozen: Mapping[str, Tensor]
) -> None:
    if not all(known.issuperset(map(id, group["params"])) for group in optimizer.param_groups):
        raise UsageError(
            "The optimizer has a parameter that is newer than the job, so it is not mixed. "
            "Add it between two `distribute` blocks."
        )
    if thawed := next((name for name, p in frozen.items() if p.requires_grad), None):
        raise UsageError(
            f"Parameter {thawed} was frozen when the job began, so it is not mixed. "
            "Unfreeze it between two `distribute` blocks."
        )
