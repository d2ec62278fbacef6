"""Summing updates as they come, and turning their mean into the model's change."""

from typing import Any

import numba
import torch
from torch import Tensor

from looseknit.federated.layout import Layout, State
from looseknit.federated.settings import RoundSettings

_FIRST_MOMENT, _SECOND_MOMENT, _ADAPTIVITY = 0.9, 0.99, 1e-3


class Total:
    """In float64, so that the order in which updates come all but never changes a float32 mean."""

    def __init__(self, layout: Layout) -> None:
        self.sum = torch.zeros(layout.size, dtype=torch.float64)
        self.weight, self.clients = 0.0, 0
        self.loss: float | None = None
        """Weighted, if the clients tell theirs."""
        self._spans = {entry.name: entry.span for entry in layout.entries}

    def clear(self) -> None:
        self.sum.zero_()
        self.weight, self.clients, self.loss = 0.0, 0, None

    def add(self, parts: State, weight: float) -> None:
        total = self.sum.numpy()
        for name, part in parts.items():
            _add_multiple(total[self._spans[name]], weight, part.numpy().reshape(-1))
        self.weight, self.clients = self.weight + weight, self.clients + 1


class OuterOptimizer:
    """FedAvg, or FedAdam (Reddi et al., 2021). Buffers take the plain mean under both."""

    def __init__(self, settings: RoundSettings, parameters: int) -> None:
        adam = settings.algorithm == "fedadam"
        self._rate, self._parameters = settings.outer_lr or (0.003 if adam else 1.0), parameters
        self.state = {name: torch.zeros(parameters) for name in ("m", "v") if adam}

    def change(self, mean: Tensor) -> Tensor:
        """In place."""
        step = mean[: self._parameters]
        if self.state:
            m = self.state["m"].lerp_(step, 1 - _FIRST_MOMENT)
            v = self.state["v"].lerp_(step * step, 1 - _SECOND_MOMENT)
            torch.div(m, v.sqrt() + _ADAPTIVITY, out=step)
        step *= self._rate
        return mean


@numba.njit(cache=True, nogil=True)
def _add_multiple(total: Any, factor: float, values: Any) -> None:
    """torch would first copy `values` to float64."""
    for i in range(len(total)):
        total[i] += factor * values[i]
