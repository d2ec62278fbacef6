"""Whether training has left a model far worse than it found it."""

import numpy as np
import torch
from torch import nn

from looseknit.job.batches import IndexedBatches
from looseknit.tasks.task import Examples, FullTask

_PROBED = 32
_LEAST_RISE = 2.0  # in a cross-entropy, the right answer has become a seventh as likely


class Probe:
    """The loss on a few training examples, which are the same on every worker and at any time."""

    def __init__(self, task: FullTask, examples: Examples, model: nn.Module, size: int) -> None:
        self._task, self._examples, self._model = task, examples, model
        size = min(max(size, 2), _PROBED)  # batch norm needs two
        spread = np.linspace(0, len(examples) - 1, _PROBED - _PROBED % size).astype(int)
        self._plan = [(0, batch.tolist()) for batch in spread.reshape(-1, size)]
        self.start = self.loss()

    def is_far_worse(self, loss: float) -> bool:
        return loss > self.start + max(_LEAST_RISE, abs(self.start) / 2)

    @torch.no_grad()
    def loss(self) -> float:
        """With each batch's own statistics, since the running ones lag behind the weights."""
        model, device = self._model.eval(), next(self._model.parameters()).device
        layers = (m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm))
        tracking = {layer: layer.track_running_stats for layer in layers}
        for layer in tracking:
            layer.training, layer.track_running_stats = True, False
        losses = [
            float(self._task.loss(model(inputs.to(device)), targets.to(device)))
            for _, (inputs, targets) in IndexedBatches(self._examples).read(0, self._plan)
        ]
        for layer, tracked in tracking.items():
            layer.training, layer.track_running_stats = False, tracked
        return sum(losses) / len(losses)
