"""One worker's part in `looseknit train`: from prepared data to a finished run folder."""

import logging
from typing import Any

import safetensors.torch
import torch

from looseknit.errors import LooseknitError, UsageError
from looseknit.job import distribute
from looseknit.runs.folder import RunFolder
from looseknit.strategies.registry import create_strategy
from looseknit.tasks.task import Prepared, in_brief
from looseknit.training.devices import choose_device
from looseknit.training.loop import Loop
from looseknit.training.settings import LoopSettings, MachineSettings, StrategySettings
from looseknit.training.stepper import Stepper

log = logging.getLogger(__name__)


def train(
    prepared: Prepared,
    settings: LoopSettings,
    mixing: StrategySettings,
    machine: MachineSettings,
    folder: RunFolder,
    command: dict[str, Any],
) -> dict[str, Any] | None:
    """Returns the summary on the worker that wrote the run, and None on the others."""
    strategy = create_strategy(mixing.strategy, **mixing.options())
    device = choose_device(machine.device)
    torch.manual_seed(settings.seed)
    model = prepared.task.build_model().to(device)
    stepper = Stepper(model, settings, device)
    counts = {"train_examples": len(prepared.train), "examples": len(prepared.scored)}
    alike = settings.model_dump() | prepared.task.describe() | counts

    with distribute(model, stepper.optimizer, strategy, settings=alike) as job:
        if len(prepared.train) < 2 * job.world_size:
            raise UsageError(
                f"{prepared.train.source} has {len(prepared.train)} examples, and each of "
                f"{job.world_size} workers needs two. Add data, or lower --workers."
            )
        torch.manual_seed(settings.seed + 1 + job.rank)  # for dropout
        if job.is_leader:
            folder.begin(command, prepared.task.describe())
            _announce(prepared, f"{job.world_size} x {device.type}, by {strategy.name}")
        figures = Loop(job, model, stepper, prepared, settings, machine).run(folder.record)
    if not job.is_leader:
        return None

    weights = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise LooseknitError("Training diverged in its last step. Lower --lr, or set --clip.")
    summary = figures | {
        "held_out": prepared.held_out,
        "train_examples": len(prepared.train),
        "workers": job.world_size,
        "strategy": strategy.name,
    }
    folder.finish(safetensors.torch.save(weights), summary)
    return summary


def _announce(prepared: Prepared, how: str) -> None:
    log.info("Training on %s: %s.", in_brief(prepared.train), how)
    if prepared.held_out:
        log.info("Scoring on %s.", in_brief(prepared.scored))
    else:
        log.info("Nothing is held out, so the last scores are of the training data. See --val.")
