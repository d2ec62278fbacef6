"""The learning rate as a function of the epoch, so that it follows the work of all workers."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A straight rise from `start` to `peak`, then a fall of that shape, or no change."""

    shape: Literal["cosine", "step", "constant", "polynomial", "plateau"]
    peak: float
    epochs: int
    start: float = 0.0
    warmup_epochs: float = 0.0
    milestones: tuple[float, ...] = ()
    decay: float = 0.1
    power: float = 1.0
    end: float = 0.0

    def rate(self, epoch: float, rises: int = 0) -> float:
        """`rises` counts the epochs so far whose loss was above that of the one before."""
        if epoch < self.warmup_epochs:
            return self.start + (self.peak - self.start) * epoch / self.warmup_epochs
        done = (epoch - self.warmup_epochs) / (self.epochs - self.warmup_epochs)
        if self.shape == "polynomial":
            return self.end + (self.peak - self.end) * max(1 - done, 0) ** self.power
        if self.shape == "cosine":
            return self.peak * (1 + math.cos(math.pi * done)) / 2
        if self.shape == "step":
            return self.peak * self.decay ** sum(epoch >= mark for mark in self.milestones)
        return self.peak * 0.5**rises if self.shape == "plateau" else self.peak
