"""Whether a worker's own steps have made its weights explode."""

import math
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from looseknit.replica.weights import Weights

SUSPECT, EXPLODED = 10.0, 100.0
"""Norms, over the usual one, at which weights are not mixed, and at which they are not kept."""

_LEAST_SIZE, _LEAST_NORM = 0.1, 10.0  # of a weight, and of all: any growth below these is usual
_EARLY_STEPS = 2
_NEW_RATE = 1.5  # times the highest so far


class Growth:
    """The usual norm follows the real one upwards, but no faster than the cube of the steps.

    That is how warm-up and momentum together make weights grow. Only in the first steps at a new
    rate may they jump, to the scale of their data.
    """

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.usual = self.norm = max(_LEAST_SIZE * math.sqrt(weights.count), _LEAST_NORM)
        self._steps, self._rates = 0, list[float]()
        self._readings: deque[tuple[float, Tensor, torch.cuda.Event | None]] = deque()

    @property
    def may_jump(self) -> bool:
        return self._steps <= _EARLY_STEPS

    def before_step(self) -> None:
        if not self._steps:
            self.accept()

    def after_step(self, rates: Sequence[float]) -> None:
        highest = [*self._rates, *[0.0] * len(rates)][: len(rates)]
        is_new = any(rate > _NEW_RATE * most for rate, most in zip(rates, highest, strict=True))
        self._steps, self._rates = 1 if is_new else self._steps + 1, list(map(max, rates, highest))
        allowed = 1.0 if self.may_jump else (self._steps / (self._steps - 1)) ** 3
        norm, done = self._weights.norm(), None
        if norm.is_cuda:
            stream = torch.cuda.current_stream(norm.device)
            norm, done = norm.to("cpu", non_blocking=True), stream.record_event()
        self._readings.append((allowed, norm, done))
        self.excess(wait=False)

    def accept(self) -> None:
        """The weights as they are now are usual."""
        if math.isfinite(norm := float(self._weights.norm())):
            self.usual = max(self.usual, norm)

    def excess(self, wait: bool = True) -> float:
        """The norm over the usual one; infinite if a weight is not finite. Without `wait` it is
        of the last step, or on a GPU of the last that is known."""
        now = float(self._weights.norm()) if wait else None
        while self._readings and (wait or not (done := self._readings[0][2]) or done.query()):
            allowed, reading, _ = self._readings.popleft()
            self._follow(float(reading), allowed)
        norm = self.norm if now is None else now
        if not math.isfinite(norm):
            return math.inf
        return norm / self.usual if self._steps else 1.0

    def _follow(self, norm: float, allowed: float) -> None:
        exploded, self.norm = self.norm > EXPLODED * self.usual, norm
        if math.isfinite(norm) and not exploded:  # time does not heal an explosion
            self.usual = max(self.usual, min(norm, self.usual * allowed))
