"""What a worker has sent, for how long it has waited for the others, and how its training goes."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

Sample = NDArray[np.float16]


class Meter:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now, self.sent = now, 0
        self.distance: float | None = None
        """From the workers' last mean to this one's weights, over the mean's length."""
        self.wants_sample = True
        self.sample: Sample = np.empty(0, np.float16)
        """A few weights, from the same places on every worker."""
        self.sample_scale = 0.0
        """Turns the distance between two samples into an estimate of `distance`."""
        self._loss: float | None = None
        self._losses: tuple[Any, int] = (0.0, 0)
        self._began: float | None = None
        self._waits: tuple[float, float | None] = (0.0, None)  # in all, and since when

    @property
    def has_started(self) -> bool:
        return self._began is not None

    def start(self) -> None:
        self._began, self._waits = self._now(), (0.0, None)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        waited, outer = self._waits
        self._waits = waited, (since := outer or self._now())
        try:
            yield
        finally:
            if outer is None:
                self.add_wait(self._now() - since)

    def add_wait(self, seconds: float) -> None:
        self._waits = self._waits[0] + seconds, None

    def add_sum(self, size: float, workers: int) -> None:
        """An all-reduce of so many bytes. gloo counts none, so this is what a ring sends."""
        self.sent += round(2 * size * (workers - 1) / workers)

    def add_loss(self, loss: Any) -> None:
        """A number, or a tensor that a GPU may still be computing."""
        self._losses = self._losses[0] + loss, self._losses[1] + 1

    def read_losses(self) -> None:
        """On the loop's own thread, as it may wait for a GPU."""
        (total, count), self._losses = self._losses, (0.0, 0)
        if count:
            mean = float(f"{float(total) / count:.4g}")
            self._loss = mean if math.isfinite(mean) else None

    def reading(self) -> dict[str, Any]:
        """Empty before the start. Any thread may ask."""
        if self._began is None:
            return {}
        (waited, since), now = self._waits, self._now()
        waited += now - (since or now)
        seconds = {"computing": max(now - self._began - waited, 0), "waiting": waited}
        others = {"sent": self.sent, "distance": self.distance, "loss": self._loss}
        return {name: round(x, 3) for name, x in seconds.items()} | others
