"""Nothing waits forever: these are the bounds, in seconds unless they say otherwise."""

from dataclasses import dataclass

START_SECONDS = 600.0
"""For the coordinator and the other hosts to appear."""

SILENCE_SECONDS = 10.0
PATIENCE_SECONDS = 600.0

SLOWEST_RATE = 25_000
"""Bytes a second. A link that has carried less, over a whole wait, is taken to be down."""

CHECKPOINT_SECONDS = 600.0
"""For the next checkpoint, by default."""


@dataclass(frozen=True)
class Limits:
    timeout: float = SILENCE_SECONDS
    """For a worker's heartbeat."""
    patience: float = PATIENCE_SECONDS
    """For a worker that has yet to start, or lives but does nothing, while all others wait."""

    @property
    def lease(self) -> float:
        """For the coordinator. Longer, so that a worker that was briefly cut off can return."""
        return 3 * self.timeout
