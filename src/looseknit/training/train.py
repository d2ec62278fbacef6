"""One worker's part in `looseknit train`: from prepared data to a finished run folder."""

import logging
from collections import Counter
from collections.abc import Iterator

import torch
from torch import nn

from looseknit.cluster.devices import choose_device
from looseknit.cluster.fault_settings import FaultSettings
from looseknit.cluster.mesh import replica_mesh
from looseknit.cluster.reports import own_replica_size
from looseknit.errors import UsageError
from looseknit.job import distribute
from looseknit.job.run import Run
from looseknit.strategies.registry import create_strategy
from looseknit.tasks.task import Prepared, in_brief
from looseknit.training.loop import Loop, Tally
from looseknit.training.probe import Probe
from looseknit.training.settings import (
    LoopSettings,
    MachineSettings,
    StrategySettings,
)
from looseknit.training.stepper import Stepper

log = logging.getLogger(__name__)


def train(
    prepared: Prepared,
    settings: LoopSettings,
    mixing: StrategySettings,
    faults: FaultSettings,
    machine: MachineSettings,
    run: Run,
    min_workers: int | None,
) -> bool:
    """Returns whether this worker ended as the leader."""
    if settings.val_every and not prepared.held_out:
        raise UsageError("--val-every has no effect with nothing held out. Give --val.")
    strategy = create_strategy(mixing.strategy, **mixing.options())
    device = choose_device(machine.device)
    torch.manual_seed(settings.seed)
    model = prepared.task.first_model()
    if mixing.shard and own_replica_size() > 1:
        _shard(model, device)
    model.to(device)
    stepper, tally = Stepper(model, settings, device), Tally()
    probe = Probe(prepared.task, prepared.train, model, settings.batch_size)
    about = {"held_out": prepared.held_out, "train_examples": len(prepared.train)}
    run.task, run.summary = prepared.task.describe(), lambda: tally.figures | about
    run.machine["checksums"], run.files = prepared.checksums, prepared.task.files()

    with distribute(
        model,
        stepper.optimizer,
        strategy,
        run=run,
        state={"scaler": stepper.scaler, "tally": tally},
        settings=settings.model_dump(exclude_none=True)
        | run.task
        | about
        | {"examples": len(prepared.scored), "checksums of the data": prepared.checksums},
        min_workers=min_workers,
        **faults.model_dump(),
    ) as job:
        if not settings.steps and len(prepared.train) < 2 * job.world_size:
            raise UsageError(
                f"{prepared.train.source} has {len(prepared.train)} examples, and each of "
                f"{job.world_size} workers needs two. Add data, or lower --workers."
            )
        torch.manual_seed(settings.seed + 1 + job.rank + job.step * job.world_size)  # for dropout
        if job.is_leader:
            _announce(prepared, f"{job.world_size} x {device.type}, by {strategy.name}")
        Loop(job, model, stepper, tally, probe, prepared, settings, machine).run()
    return job.is_leader


def _shard(model: nn.Module, device: torch.device) -> None:
    """Each of a stack of layers is gathered by itself, so that a GPU never holds them all."""
    from torch.distributed.fsdp import fully_shard

    for parameter in model.parameters():  # FSDP refuses channels-last ones
        parameter.data = parameter.data.contiguous()
    mesh, owners = replica_mesh(device.type), Counter(map(id, _parameters_with_ties(model)))
    for stack in reversed([part for part in model.modules() if isinstance(part, nn.ModuleList)]):
        for layer in (layer for layer in stack if not isinstance(layer, nn.ModuleList)):
            own = Counter(map(id, _parameters_with_ties(layer)))
            if own and all(owners[parameter] == count for parameter, count in own.items()):
                fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)


def _parameters_with_ties(module: nn.Module) -> Iterator[nn.Parameter]:
    return (parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def _announce(prepared: Prepared, how: str) -> None:
    log.info("Training on %s: %s.", in_brief(prepared.train), how)
    if prepared.held_out:
        log.info("Scoring on %s.", in_brief(prepared.scored))
    else:
        log.info("Nothing is held out, so the last scores are of the training data. See --val.")
