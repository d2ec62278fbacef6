"""Summing updates as they come, and turning their mean into the model's change."""

import statistics
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from looseknit.federated.layout import Layout, State, subtract
from looseknit.federated.settings import RoundSettings

_FIRST_MOMENT, _SECOND_MOMENT, _ADAPTIVITY = 0.9, 0.99, 1e-3
_SORTED_AT_ONCE = 1 << 16


class Total:
    """In float64, so that the order in which updates come all but never changes a float32 mean."""

    def __init__(self, layout: Layout) -> None:
        self.sum = torch.zeros(layout.size, dtype=torch.float64)
        self.weight, self.clients = 0.0, 0
        self.losses: list[tuple[float, int]] = []
        """Each with its number of examples, if the clients tell theirs."""
        self._layout, self._spans = layout, {entry.name: entry.span for entry in layout.entries}
        self._mean = torch.empty(layout.size)

    def clear(self) -> None:
        self.sum.zero_()
        self.weight, self.clients, self.losses = 0.0, 0, []

    def add(self, parts: State, weight: float) -> None:
        total = self.sum.numpy()
        for name, part in parts.items():
            _add_multiple(total[self._spans[name]], weight, part.numpy().reshape(-1))
        self.weight, self.clients = self.weight + weight, self.clients + 1

    def take_changes(self, afters: Sequence[State], before: State, weights: list[float]) -> None:
        """As `add` of each difference, unchecked, and it puts `before` back: all in one pass."""
        total, factors = self.sum.numpy(), tuple(map(float, weights))
        for name, shape, span in self._layout.entries:
            news, old = [after[name] for after in afters], before[name]
            if all(
                x.is_cpu and x.dtype == torch.float32 and x.is_contiguous() for x in (old, *news)
            ):
                flat = tuple(new.numpy().ravel() for new in news)
                _take_changes(total[span], factors, flat, old.numpy().ravel())
                continue
            for new, weight in zip(news, weights, strict=True):
                subtract(new, old, self._mean[span].view(shape))
                _add_multiple(total[span], weight, self._mean[span].numpy())
                new.copy_(old)
        self.weight, self.clients = sum(weights, self.weight), self.clients + len(weights)

    def terms(self) -> list[Tensor]:
        """Of a survey: the sum alone, or each client's answer if those are kept."""
        return [self.sum]

    def mean(self, weight: float) -> Tensor:
        """In float32. The next call overwrites it."""
        np.divide(self.sum.numpy(), weight, out=self._mean.numpy(), casting="same_kind")
        return self._mean

    def loss(self) -> float:
        return sum(loss * examples for loss, examples in self.losses) / self.weight


class TrimmedTotal(Total):
    """For each number, the mean of the clients' values but the extremes (Yin et al., 2018).

    Clients count equally, since one that lies can claim any weight. It keeps all of their updates.
    """

    def __init__(self, layout: Layout, settings: RoundSettings) -> None:
        super().__init__(layout)
        self._settings, self._updates = settings, list[Tensor]()

    def clear(self) -> None:
        super().clear()
        self._updates = []

    def add(self, parts: State, weight: float) -> None:
        self._updates.append(torch.cat([parts[name].reshape(-1) for name in self._spans]))
        self.weight, self.clients = self.weight + weight, self.clients + 1

    def terms(self) -> list[Tensor]:
        return self._updates

    def mean(self, weight: float) -> Tensor:
        cut = self._settings.liars_among(self.clients)
        for first in range(0, len(self._mean), _SORTED_AT_ONCE):
            span = slice(first, first + _SORTED_AT_ONCE)
            ranked = np.sort(np.stack([update[span] for update in self._updates], axis=1))
            self._mean.numpy()[span] = ranked[:, cut : self.clients - cut].mean(1, np.float64)
        return self._mean

    def loss(self) -> float:
        return statistics.median(loss for loss, _ in self.losses)


def create_total(layout: Layout, settings: RoundSettings) -> Total:
    return Total(layout) if settings.aggregate == "mean" else TrimmedTotal(layout, settings)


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
        if self._rate != 1:
            step *= self._rate
        return mean


@numba.njit(cache=True, nogil=True)
def _add_multiple(total: Any, factor: float, values: Any) -> None:
    """torch would first copy `values` to float64."""
    for i in range(len(total)):
        total[i] += factor * values[i]


@numba.njit(cache=True, nogil=True)
def _take_changes(total: Any, factors: Any, afters: Any, before: Any) -> None:
    """`afters` and `factors` are tuples, so the inner loop is unrolled."""
    for i in range(len(total)):
        so_far, old = total[i], before[i]
        for n in range(len(afters)):
            new, afters[n][i] = afters[n][i], old
            so_far += factors[n] * (new - old if new != old else np.float32(0))  # as `subtract`
        total[i] = so_far
