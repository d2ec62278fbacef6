"""The one training loop. It knows neither the task nor the strategy.

Under --steps, what the job and this file call an epoch is a stretch of steps.
"""

import itertools
import logging
import math
import time
from collections.abc import Iterable
from contextlib import nullcontext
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
from looseknit.training.probe import Probe
from looseknit.training.settings import LoopSettings, MachineSettings
from looseknit.training.stepper import Stepper, create_schedule
from looseknit.training.stretches import Stretch, stretch_ends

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
    workers: int = 0
    """The most that a stretch has been dealt to."""
    began: float = field(default_factory=time.monotonic)

    def state_dict(self) -> dict[str, Any]:
        counts = {"figures": self.figures, "loss": self.loss, "examples": self.examples}
        counts |= {"rises": self.rises, "workers": self.workers}
        return counts | {"seconds": time.monotonic() - self.began}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.figures, self.loss, self.examples = state["figures"], state["loss"], state["examples"]
        self.began = time.monotonic() - state["seconds"]
        self.rises, self.workers = state.get("rises", 0), state.get("workers", 0)


@dataclass
class Loop:
    job: Job
    model: nn.Module
    stepper: Stepper
    tally: Tally
    probe: Probe
    prepared: Prepared
    settings: LoopSettings
    machine: MachineSettings

    def __post_init__(self) -> None:
        self._device = next(self.model.parameters()).device
        steps, epochs = self.settings.steps, range(1, self.settings.epochs + 1)
        self._ends = stretch_ends(steps, self.settings.val_every) if steps else epochs
        """Of each epoch, in the unit that the user counts in."""

    def run(self) -> None:
        job, settings, train = self.job, self.settings, self.prepared.train
        to_score = self._loader(self.prepared.scored, settings.batch_size, shuffle=False)
        whole = self._loader(train, settings.step_size, shuffle=True, balance=True)
        with showing_progress(lambda: job.is_leader) as show:
            for epoch in job.epochs(len(self._ends)):
                batches = self._stretch(epoch) if settings.steps else whole
                figures: dict[str, Any] = {"train_loss": self._train_epoch(epoch, batches, show)}
                before = self.tally.figures.get("train_loss", math.inf)
                if before < self.probe.start and self.probe.is_far_worse(figures["train_loss"]):
                    self._require_no_worse(epoch, {})  # before a checkpoint displaces a good one
                if self._is_scored(self._ends[epoch]):
                    figures |= self._score(epoch, to_score)
                if job.is_live:
                    job.record(self._conclude(epoch, figures))

    def _stretch(self, epoch: int) -> Iterable[Any]:
        """The batches that bring this worker to the stretch's last step."""
        start, end = [0, *self._ends][epoch : epoch + 2]
        train, size, tally = self.prepared.train, self.settings.step_size, self.tally
        tally.workers = max(tally.workers, self.job.world_size)
        # Twice what it takes: a worker that resumes behind the others has steps to make up.
        places = range(start * size * tally.workers, (2 * end - start) * size * tally.workers)
        options = loader_options(train, self.machine, self._device)
        stretch, seed = Stretch(train, places, self.settings.seed), self.settings.seed
        loader = self.job.loader(stretch, size, seed=seed, shuffle=False, **options)
        return itertools.takewhile(lambda _: self.job.step < end, loader)

    def _train_epoch(self, epoch: int, batches: Iterable[Any], show: Show) -> float:
        """Returns the mean loss over all workers: NaN if none had a finite one."""
        self.model.train()
        tally, schedule = self.tally, create_schedule(self.settings, self.job.world_size)
        no_sync = getattr(self.job.model, "no_sync", nullcontext)
        for inputs, targets in batches:
            # Rounded, so that a milestone is not missed by the last bit.
            rate = schedule.rate(round(self._progress() * self.settings.epochs, 9), tally.rises)
            loss = self.stepper.step(self._loss, rate, (inputs, targets), no_sync)
            if not self.stepper.scaler.is_enabled() or loss.isfinite():  # or it was skipped
                tally.loss = tally.loss + loss * len(targets)
                tally.examples += len(targets)
                self.job.show_loss(loss)
            show(self._progress(), self._words(epoch))
        mean = self.job.mean(tally.loss.item() / max(tally.examples, 1), weight=tally.examples)
        tally.loss, tally.examples = torch.zeros(()), 0
        return float(mean)

    def _progress(self) -> float:
        return self.job.step / self.settings.steps if self.settings.steps else self.job.progress

    def _is_scored(self, end: int) -> bool:
        """To score, workers average their whole models, which takes long on a thin link."""
        usual = 0 if self.settings.steps else 1
        every = usual if self.settings.val_every is None else self.settings.val_every
        return end == self._ends[-1] or (self.prepared.held_out and every > 0 and not end % every)

    def _score(self, epoch: int, batches: Any) -> dict[str, float]:
        with self.job.averaged():
            for _ in range(_SCORING_ATTEMPTS):  # a worker that is lost takes its share with it
                distinct = batches.distinct_batches()
                scores = score(self.prepared.task, self.model, batches, self.job, distinct)
                if scores["examples"] == len(self.prepared.scored) or not self.job.is_live:
                    break
            if epoch + 1 == len(self._ends):
                self._require_no_worse(epoch, scores)
        return scores

    def _require_no_worse(self, epoch: int, scores: dict[str, float]) -> None:
        loss = self.job.mean(self.probe.loss(scores))
        if self.job.is_live and self.probe.is_far_worse(loss):
            raise self._divergence(
                epoch, f": its loss rose from {self.probe.start:.3g} to {loss:.3g}"
            )

    def _divergence(self, epoch: int, how: str = "") -> LooseknitError:
        return LooseknitError(
            f"Training diverged in {self._words(epoch)}{how}. Lower --lr or set a small --clip, "
            "and start again with --overwrite."
        )

    def _conclude(self, epoch: int, figures: dict[str, Any]) -> dict[str, Any]:
        if not all(map(math.isfinite, figures.values())):
            raise self._divergence(epoch)
        self.tally.rises += figures["train_loss"] > self.tally.figures.get("train_loss", math.inf)
        seconds = round(time.monotonic() - self.tally.began, 3)
        place = {} if self.settings.steps else {"epoch": epoch + 1}
        self.tally.figures = place | {"step": self.job.step, "seconds": seconds} | figures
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

    def _loader(self, examples: Examples, size: int, **order: bool) -> Any:
        options = loader_options(examples, self.machine, self._device)
        return self.job.loader(examples, size, seed=self.settings.seed, **order, **options)

    def _words(self, epoch: int) -> str:
        if self.settings.steps:
            return f"step {self.job.step}/{self.settings.steps}"
        return f"epoch {epoch + 1}/{self.settings.epochs}"
