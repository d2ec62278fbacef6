"""How a link copes with what is sent over it, as its receiving end can tell."""

import math
from collections import deque

_REMEMBERED = 128  # messages, or twice as many, so that clocks may drift and routes change
_TIMED = 4  # messages


class Arrivals:
    """The two ends' clocks need not agree: only changes in their difference are used."""

    def __init__(self) -> None:
        self.delay = 0.0
        """Seconds that the last message took, beyond what the quickest recent one did."""
        self.rate = math.inf
        """Bytes a second, over the last few messages. While `delay` grows, the link has no more."""
        self._count = 0
        self._quickest = [math.inf, math.inf]
        self._last: deque[tuple[float, int]] = deque(maxlen=_TIMED)

    def record(self, size: int, sent: float, arrived: float) -> None:
        if self._count % _REMEMBERED == 0:
            self._quickest = [self._quickest[1], math.inf]
        self._count += 1
        self._quickest[1] = min(self._quickest[1], arrived - sent)
        self.delay = arrived - sent - min(self._quickest)
        self._last.append((arrived, size))
        (began, _), *since = self._last
        if arrived > began:
            self.rate = sum(size for _, size in since) / (arrived - began)
