"""One worker's part in `looseknit train`: from prepared data to a finished run folder."""

import logging

import torch

from looseknit.cluster.fault_settings import FaultSettings
from looseknit.errors import UsageError
from looseknit.job import distribute
from looseknit.job.run import Run
from looseknit.strategies.registry import create_strategy
from looseknit.tasks.task import Prepared, in_brief
from looseknit.training.devices import choose_device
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
    model = prepared.task.first_model().to(device)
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


def _announce(prepared: Prepared, how: str) -> None:
    log.info("Training on %s: %s.", in_brief(prepared.train), how)
    if prepared.held_out:
        log.info("Scoring on %s.", in_brief(prepared.scored))
    else:
        log.info("Nothing is held out, so the last scores are of the training data. See --val.")
