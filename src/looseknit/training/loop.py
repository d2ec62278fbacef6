"""The one training loop. It knows neither the task nor the strategy."""

import functools
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from looseknit.errors import LooseknitError, UsageError
from looseknit.job import Job
from looseknit.tasks.task import Examples, Prepared
from looseknit.training.devices import loader_options
from looseknit.training.evaluation import in_words, score
from looseknit.training.progress import Show, showing_progress
from looseknit.training.settings import LoopSettings, MachineSettings
from looseknit.training.stepper import Stepper, create_schedule

log = logging.getLogger(__name__)


@dataclass
class Loop:
    job: Job
    model: nn.Module
    stepper: Stepper
    prepared: Prepared
    settings: LoopSettings
    machine: MachineSettings

    def __post_init__(self) -> None:
        self._device = next(self.model.parameters()).device
        self._schedule = create_schedule(self.settings, self.job.world_size)

    def run(self, record: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
        """Returns the last epoch's figures. The leader records each epoch's."""
        job, epochs, began = self.job, self.settings.epochs, time.monotonic()
        batches = self._loader(self.prepared.train, shuffle=True)
        to_score = self._loader(self.prepared.scored, shuffle=False)
        with showing_progress(job.is_leader) as show:
            for epoch in job.epochs(epochs):
                loss = self._train_epoch(epoch, batches, show)
                figures: dict[str, Any] = {"train_loss": loss}
                if self.prepared.held_out or epoch + 1 == epochs:
                    with job.averaged():
                        figures |= score(self.prepared.task, self.model, to_score, job)
                if not all(map(math.isfinite, figures.values())):
                    raise LooseknitError(
                        f"Training diverged in epoch {epoch + 1}. Lower --lr, or set --clip."
                    )
                seconds = round(time.monotonic() - began, 3)
                figures = {"epoch": epoch + 1, "step": job.step, "seconds": seconds} | figures
                if job.is_leader:
                    record(figures)
                    scores = f"; {in_words(figures)}" if "examples" in figures else ""
                    log.info("%s: loss %.4f%s", self._words(epoch), loss, scores)
        return figures

    def _train_epoch(self, epoch: int, batches: Any, show: Show) -> float:
        """Returns the mean loss over all workers."""
        self.model.train()
        total, count = torch.zeros((), device=self._device), 0
        for inputs, targets in batches:
            # Rounded, so that a milestone is not missed by the last bit.
            rate = self._schedule.rate(round(self.job.progress * self.settings.epochs, 9))
            loss = self.stepper.step(functools.partial(self._loss, inputs, targets), rate)
            total += loss * len(targets)
            count += len(targets)
            show(self.job.progress, self._words(epoch))
        return float(self.job.mean(total.item() / max(count, 1), weight=count))

    def _loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        try:
            outputs = self.job.model(inputs.to(self._device, non_blocking=True))
        except ValueError as error:
            if len(targets) > 1:
                raise
            raise UsageError(  # from batch norm
                "This model cannot train on a batch of one example. Set --batch-size to 4 or more."
            ) from error
        return self.prepared.task.loss(outputs, targets.to(self._device, non_blocking=True))

    def _loader(self, examples: Examples, shuffle: bool) -> Any:
        options = loader_options(examples, self.machine, self._device)
        size, seed = self.settings.batch_size, self.settings.seed
        return self.job.loader(examples, size, shuffle=shuffle, seed=seed, **options)

    def _words(self, epoch: int) -> str:
        return f"epoch {epoch + 1}/{self.settings.epochs}"
