"""Whether a worker's own steps have made its weights explode."""

import math
from collections import deque

import torch
from torch import Tensor

from looseknit.replica.weights import Weights

SUSPECT, EXPLODED = 10.0, 100.0
"""Norms, over the usual one, at which weights are not mixed, and at which they are not kept."""

_LEAST_SIZE, _LEAST_NORM = 0.1, 10.0  # of a weight, and of all: any growth below these is usual
_FREE_STEPS = 2  # in which weights may jump to the scale of their data
_STEADY_GROWTH = 1.05


class Growth:
    """The usual norm follows the real one upwards: freely at first, and then by 5% a step."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._usual = self._norm = max(_LEAST_SIZE * math.sqrt(weights.count), _LEAST_NORM)
        self._is_known = False
        self._readings: deque[tuple[float | None, Tensor, torch.cuda.Event | None]] = deque()

    def after_step(self, step: int) -> None:
        # Warm-up and momentum together make weights grow as the cube of the time.
        free = step <= _FREE_STEPS
        self._read(math.inf if free else max((step / (step - 1)) ** 3, _STEADY_GROWTH))
        self._is_known = not free

    def after_mixing(self) -> None:
        """What came from other workers has passed their own checks."""
        self._read(None)

    def excess(self, wait: bool = True) -> float:
        """The norm over the usual one; infinite if a weight is not finite. Without `wait` it is
        of the last step, or on a GPU of the last that is known."""
        norm = float(self._weights.norm()) if wait else None
        while self._readings and (wait or not (done := self._readings[0][2]) or done.query()):
            allowed, reading, _ = self._readings.popleft()
            self._follow(float(reading), allowed)
        norm = self._norm if norm is None else norm
        if not math.isfinite(norm):
            return math.inf
        return norm / self._usual if self._is_known else 1.0

    def _read(self, allowed: float | None) -> None:
        norm, done = self._weights.norm(), None
        if norm.is_cuda:
            stream = torch.cuda.current_stream(norm.device)
            norm, done = norm.to("cpu", non_blocking=True), stream.record_event()
        self._readings.append((allowed, norm, done))
        self.excess(wait=False)

    def _follow(self, norm: float, allowed: float | None) -> None:
        excess, self._norm = self._norm / self._usual, norm
        if not math.isfinite(norm) or not (allowed == math.inf or excess <= EXPLODED):
            return
        reached = norm / max(excess, 1) if allowed is None else min(norm, self._usual * allowed)
        self._usual = max(self._usual, reached)
