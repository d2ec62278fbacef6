"""A table model's scores on all sites' held-out rows, from the sum of each site's totals."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from looseknit.federated.local import Learner
from looseknit.tasks.table.examples import input_size
from looseknit.tasks.table.task import TableTask
from looseknit.training.evaluation import figures_from, score_totals

_UNIT = 1 << 20


class ScoreTally:
    def __init__(self, learner: Learner) -> None:
        task = learner.task
        assert isinstance(task, TableTask)
        targets = torch.zeros(1, dtype=torch.int64 if task.spec.columns.classes else torch.float32)
        blank = score_totals(
            task, learner.model, [(torch.zeros(1, input_size(task.spec)), targets)]
        )
        self._task, self._shapes = task, {name: blank[name].shape for name in sorted(blank)}
        self.size = sum(shape.numel() for shape in self._shapes.values())

    def numbers(self, totals: dict[str, Tensor]) -> NDArray[np.int64]:
        flat = torch.cat([totals[name].flatten() for name in self._shapes])
        return (flat * _UNIT).round().long().numpy()

    def figures(self, numbers: NDArray[np.int64]) -> dict[str, float]:
        parts = torch.from_numpy(numbers / _UNIT).split([s.numel() for s in self._shapes.values()])
        each = zip(self._shapes.items(), parts, strict=True)
        return figures_from(self._task, {name: part.view(shape) for (name, shape), part in each})
