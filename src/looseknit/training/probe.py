"""Whether training has left a model far worse than it found it."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from looseknit.job.data.batches import IndexedBatches
from looseknit.tasks.task import Examples, FullTask

_PROBED = 32
_LEAST_RISE = 2.0  # in a cross-entropy, the right answer has become a seventh as likely
_MOST_LAG = 30  # times the loss, which running statistics that lag behind the weights can cause


class Probe:
    """The loss on a few training examples, which are the same on every worker and at any time."""

    def __init__(self, task: FullTask, examples: Examples, model: nn.Module, size: int) -> None:
        self._task, self._examples, self._model = task, examples, model
        size = min(max(size, 2), _PROBED)  # batch norm needs two
        spread = np.linspace(0, len(examples) - 1, _PROBED - _PROBED % size).astype(int)
        batches = np.random.default_rng(0).permutation(spread).reshape(-1, size)
        self._plan = [(0, batch.tolist()) for batch in batches]
        self.start = min(self._losses())

    def is_far_worse(self, loss: float) -> bool:
        most = self.start + max(_LEAST_RISE, abs(self.start) / 2)
        return math.isfinite(most) and not loss <= most

    def loss(self, scores: Mapping[str, float] = {}) -> float:
        """`scores` are of more examples, and may show a rare but huge loss that these lack."""
        running, own = self._losses()
        worst = max(running, scores.get("logloss", scores.get("loss", running)))
        if math.isnan(running):
            return running
        return max(min(running, own), worst / _MOST_LAG if worst > 0 else worst)

    def _losses(self) -> tuple[float, float]:
        """With batch norm's running statistics, and with each batch's own."""
        modules = self._model.eval().modules()
        layers = (m for m in modules if isinstance(m, nn.modules.batchnorm._BatchNorm))
        tracking, running = [layer for layer in layers if layer.track_running_stats], self._mean()
        for layer in tracking:
            layer.training, layer.track_running_stats = True, False
        own = self._mean() if tracking else running
        for layer in tracking:
            layer.training, layer.track_running_stats = False, True
        return running, own

    @torch.no_grad()
    def _mean(self) -> float:
        device = next(self._model.parameters()).device
        losses = [
            float(self._task.loss(self._model(inputs.to(device)), targets.to(device)))
            for _, (inputs, targets) in IndexedBatches(self._examples).read(0, self._plan)
        ]
        return sum(losses) / len(losses)
