"""Time as a process lives it."""

import threading
import time

_SHORTEST_PAUSE = 2.0


class WakingClock:
    """Stands still while the process is frozen, provided that some thread reads it often."""

    def __init__(self) -> None:
        self._seconds, self._pauses, self._read_at = 0.0, 0, time.monotonic()
        self._lock = threading.Lock()

    def now(self) -> float:
        with self._lock:
            earlier, self._read_at = self._read_at, time.monotonic()
            if self._read_at - earlier > _SHORTEST_PAUSE:
                self._pauses += 1
            else:
                self._seconds += self._read_at - earlier
            return self._seconds

    def pauses(self) -> int:
        """How often the process has been frozen."""
        self.now()
        return self._pauses
