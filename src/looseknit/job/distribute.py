"""The one line that a user adds."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer

from looseknit.cluster.group import join_group
from looseknit.cluster.hub.invitation import find_invitation, refusal_of
from looseknit.cluster.limits import CHECKPOINT_SECONDS, PATIENCE_SECONDS, SILENCE_SECONDS, Limits
from looseknit.cluster.reports import briefing
from looseknit.errors import UsageError
from looseknit.job.agreement import describe, describe_optimizers
from looseknit.job.evaluation_watch import EvaluationWatch
from looseknit.job.job import Job
from looseknit.job.lifetime import Lifetime
from looseknit.job.parallelism import replica_of
from looseknit.job.recovery.checkpoint import Intervals
from looseknit.job.run import Run
from looseknit.job.setup import Setup, describe_code, describe_schedules
from looseknit.job.worker import Stateful, Worker
from looseknit.replica.packing import pack
from looseknit.replica.step_hooks import step_hooks
from looseknit.runs.folder import RunFolder
from looseknit.runs.session import Session
from looseknit.strategies.base import Strategy, require_at_least
from looseknit.strategies.registry import create_strategy


@contextmanager
def distribute(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    strategy: str | Strategy = "gossip",
    *,
    run: str | os.PathLike[str] | Run | None = None,
    state: Mapping[str, Stateful] | None = None,
    checkpoint_seconds: float | None = None,
    checkpoint_epochs: int | None = None,
    min_workers: int | None = None,
    settings: Mapping[str, Any] | None = None,
    timeout: float = SILENCE_SECONDS,
    patience: float = PATIENCE_SECONDS,
    invite: str | os.PathLike[str] | None = None,
    _step: int = 0,
) -> Iterator["Job"]:
    """Train `model` together with the job's other workers, for the length of the block.

    All start from worker 0's weights, or from a checkpoint, and end with the mean of the
    survivors'. An exception leaves at once, with no averaging.

        with looseknit.distribute(model, optimizer) as job:
            for x, y in job.loader(dataset, batch_size=32):
                optimizer.zero_grad()
                loss_fn(job.model(x), y).backward()
                optimizer.step()

    Args:
        model: the module to train, already on its device. Under `--replica-size` it may be
            sharded by FSDP2, or in DDP.
        optimizer: its optimizer, or a list of them. Workers mix their weights after each step.
        strategy: how they mix: a name, or an object from `looseknit.strategies`.
        run: the folder to checkpoint in, to resume from, and to write the model to.
        state: whatever else has a `state_dict` to save and to hand on, such as a scheduler.
        checkpoint_seconds: the longest time between checkpoints. Default: 600.
        checkpoint_epochs: also save after every so many epochs. Default: 1.
        min_workers: stop when fewer are left. Default: the launcher's --min-workers, or 1.
        settings: anything else that must be the same on every worker and at every resume, as text.
        timeout: seconds without an answer after which a worker counts as lost.
        patience: seconds that all the others wait for one that is alive but does nothing.
        invite: an invitation to a hub, or a file that holds one. Default: LOOSEKNIT_INVITE.
        _step: for the integrations: that of a checkpoint which the library has loaded.
    """
    if isinstance(strategy, str):
        strategy = create_strategy(strategy)
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    _check_arguments(model, optimizers, strategy, timeout=timeout, patience=patience)
    if (invitation := find_invitation(invite)) and strategy._sends_by_gloo:
        raise refusal_of(strategy.name)
    state, intervals = _checked(state or {}), _intervals(run, checkpoint_seconds, checkpoint_epochs)
    if run is not None and not isinstance(run, Run):
        run = Run(Session(RunFolder.at(run), command={}))
    replica, least = replica_of(model, optimizers), _min_workers(min_workers, strategy)
    if run:
        pack({"the extra state of module": replica.buffers.extra_states()})

    with join_group(replica.weights.device, Limits(timeout, patience), invitation) as group:
        facts = {}
        if run or not group.alone:
            facts = describe(replica, strategy, settings or {}, state)
            facts |= {"the run folder": f"saved to every {intervals.epochs} epochs"} if run else {}
        rates = describe_optimizers(replica.optimizers) | describe_schedules(state)
        rates = {} if _step else rates  # a schedule has moved them since
        setup = Setup(workers=group.founders, rates=rates, code=describe_code(replica.model, state))
        worker = Worker(replica, state, strategy, facts, group, least, setup)
        worker.position.steps = worker.position.number = _step
        lifetime = Lifetime(worker, run, intervals)

        def after_step() -> None:
            if not group.alone:
                replica.require_same_parameters()
            lifetime.after_step()

        with (
            EvaluationWatch(group),
            lifetime.job() as job,
            strategy._adjust(replica, lambda: group.replicas),
            step_hooks(replica.optimizers, lifetime.before_step, after_step),
        ):
            yield job


def _check_arguments(
    model: object, optimizers: Sequence[object], strategy: object, **waits: float
) -> None:
    are_optimizers = optimizers and all(isinstance(each, Optimizer) for each in optimizers)
    if not isinstance(model, nn.Module) or not are_optimizers:
        raise UsageError(
            "distribute takes a torch.nn.Module, then a torch.optim.Optimizer or a list of them."
        )
    if any(nn.parameter.is_lazy(p) for p in model.parameters()):
        raise UsageError("The model has lazy parameters. Run one batch through it first.")
    if not isinstance(strategy, Strategy):
        raise UsageError(f'strategy is {strategy!r}. Give a name such as "sgp", or SGP(...).')
    for name, seconds in waits.items():
        if not 1 <= seconds < math.inf:
            raise UsageError(f"{name} is {seconds}. Give a number of seconds, 1 or more.")


def _checked(state: Mapping[str, Stateful]) -> Mapping[str, Stateful]:
    """Now, and not hours later at the first checkpoint."""
    if not isinstance(state, Mapping):
        raise UsageError('state takes names and objects, as in {"scheduler": scheduler}.')
    for name, part in state.items():
        if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
            raise UsageError(f"state[{name!r}] needs the methods state_dict and load_state_dict.")
        pack({"state": {name: part.state_dict()}})
    return dict(state)


def _intervals(run: object, seconds: float | None, epochs: int | None) -> Intervals:
    if run is None and (seconds, epochs) != (None, None):
        raise UsageError("checkpoint_seconds and checkpoint_epochs need a `run` folder to save in.")
    intervals = Intervals(
        CHECKPOINT_SECONDS if seconds is None else seconds, 1 if epochs is None else epochs
    )
    require_at_least(1, checkpoint_epochs=intervals.epochs)
    if not intervals.seconds > 0:
        raise UsageError(f"checkpoint_seconds is {seconds}. Give a number above 0.")
    return intervals


def _min_workers(given: int | None, strategy: Strategy) -> int:
    launchers = found.min_workers if (found := briefing()) else None
    if given is not None and launchers not in (None, given):
        raise UsageError(f"min_workers is {given}, but --min-workers is {launchers}. Give one.")
    least = launchers if given is None else given
    if least is None:
        return 1 if strategy._policy.spares_members else 0
    require_at_least(1, min_workers=least)
    return least
