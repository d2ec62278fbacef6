"""The one training loop. It knows neither the task nor the strategy."""

import functools
import logging
import math
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from looseknit.errors import LooseknitError, UsageError
from looseknit.job import Job
from looseknit.progress import Show, showing_progress
from looseknit.tasks.task import Examples, Prepared
from looseknit.training.devices import loader_options
from looseknit.training.evaluation import in_words, score
from looseknit.training.settings import LoopSettings, MachineSettings
from looseknit.training.stepper import Stepper, create_schedule

log = logging.getLogger(__name__)

_SCORING_ATTEMPTS = 3


@dataclass
class Tally:
    """What the loop has counted, which a checkpoint keeps."""

    figures: dict[str, Any] = field(default_factory=dict)
    """Of the last epoch that was completed."""
    loss: Tensor = field(default_factory=lambda: torch.zeros(()))
    examples: int = 0
    rises: int = 0
    """Epochs whose loss was above that of the one before."""
    began: float = field(default_factory=time.monotonic)

    def state_dict(self) -> dict[str, Any]:
        counts = {"figures": self.figures, "loss": self.loss, "examples": self.examples}
        return counts | {"rises": self.rises, "seconds": time.monotonic() - self.began}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.figures, self.loss, self.examples = state["figures"], state["loss"], state["examples"]
        self.began = time.monotonic() - state["seconds"]
        self.rises = state.get("rises", 0)


@dataclass
class Loop:
    job: Job
    model: nn.Module
    stepper: Stepper
    tally: Tally
    prepared: Prepared
    settings: LoopSettings
    machine: MachineSettings

    def __post_init__(self) -> None:
        self._device = next(self.model.parameters()).device

    def run(self) -> None:
        job, epochs = self.job, self.settings.epochs
        batches = self._loader(self.prepared.train, shuffle=True, balance=True)
        to_score = self._loader(self.prepared.scored, shuffle=False)
        with showing_progress(lambda: job.is_leader) as show:
            for epoch in job.epochs(epochs):
                figures: dict[str, Any] = {"train_loss": self._train_epoch(epoch, batches, show)}
                if self.prepared.held_out or epoch + 1 == epochs:
                    figures |= self._score(to_score)
                if job.is_live:
                    job.record(self._conclude(epoch, figures))

    def _train_epoch(self, epoch: int, batches: Any, show: Show) -> float:
        """Returns the mean loss over all workers."""
        self.model.train()
        tally, schedule = self.tally, create_schedule(self.settings, self.job.world_size)
        for inputs, targets in batches:
            # Rounded, so that a milestone is not missed by the last bit.
            rate = schedule.rate(round(self.job.progress * self.settings.epochs, 9), tally.rises)
            loss = self.stepper.step(functools.partial(self._loss, inputs, targets), rate)
            tally.loss = tally.loss + loss * len(targets)
            tally.examples += len(targets)
            show(self.job.progress, self._words(epoch))
        mean = self.job.mean(tally.loss.item() / max(tally.examples, 1), weight=tally.examples)
        tally.loss, tally.examples = torch.zeros(()), 0
        return float(mean)

    def _score(self, batches: Any) -> dict[str, float]:
        with self.job.averaged():
            for _ in range(_SCORING_ATTEMPTS):  # a worker that is lost takes its share with it
                scores = score(self.prepared.task, self.model, batches, self.job)
                if scores["examples"] == len(self.prepared.scored) or not self.job.is_live:
                    break
        return scores

    def _conclude(self, epoch: int, figures: dict[str, Any]) -> dict[str, Any]:
        if not all(map(math.isfinite, figures.values())):
            raise LooseknitError(
                f"Training diverged in epoch {epoch + 1}. Lower --lr or set a small --clip, "
                "and start again with --overwrite."
            )
        self.tally.rises += figures["train_loss"] > self.tally.figures.get("train_loss", math.inf)
        seconds = round(time.monotonic() - self.tally.began, 3)
        self.tally.figures = {
            "epoch": epoch + 1,
            "step": self.job.step,
            "seconds": seconds,
        } | figures
        if self.job.is_leader:
            scores = f"; {in_words(figures)}" if "examples" in figures else ""
            log.info("%s: loss %.4f%s", self._words(epoch), figures["train_loss"], scores)
        return self.tally.figures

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

    def _loader(self, examples: Examples, **order: bool) -> Any:
        options = loader_options(examples, self.machine, self._device)
        size, seed = self.settings.batch_size, self.settings.seed
        return self.job.loader(examples, size, seed=seed, **order, **options)

    def _words(self, epoch: int) -> str:
        return f"epoch {epoch + 1}/{self.settings.epochs}"
