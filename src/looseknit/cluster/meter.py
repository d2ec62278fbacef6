"""What a worker has sent, and for how long it has waited for the others."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Meter:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now, self.sent = now, 0
        self.distance: float | None = None
        """From the workers' last mean to this one's weights, over the mean's length."""
        self._began: float | None = None
        self._waits: tuple[float, float | None] = (0.0, None)  # in all, and since when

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

    def reading(self) -> dict[str, float]:
        """Empty before the start. Any thread may ask."""
        if self._began is None:
            return {}
        (waited, since), now = self._waits, self._now()
        waited += now - (since or now)
        seconds = {"computing": max(now - self._began - waited, 0), "waiting": waited}
        distance = {} if self.distance is None else {"distance": self.distance}
        return {name: round(x, 3) for name, x in seconds.items()} | {"sent": self.sent} | distance
