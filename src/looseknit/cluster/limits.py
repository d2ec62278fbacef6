"""Nothing waits forever: these are the bounds, in seconds unless they say otherwise."""

from dataclasses import dataclass

START_SECONDS = 600.0
"""For the coordinator and the other hosts to appear."""

JOINING_SECONDS = 30.0
"""For a job or a hub that ought to be running already."""

SILENCE_SECONDS = 10.0
PATIENCE_SECONDS = 600.0

CHECKPOINT_SECONDS = 600.0
"""For the next checkpoint, by default."""


@dataclass(frozen=True)
class Limits:
    timeout: float = SILENCE_SECONDS
    """For an answer from a worker."""
    patience: float = PATIENCE_SECONDS
    """For a worker that has yet to start, or lives but does nothing, while all others wait."""

    @property
    def lease(self) -> float:
        """For a side without a quorum. Longer, so that the other side has always acted first."""
        return 3 * self.timeout

    @property
    def heartbeat(self) -> float:
        return min(self.timeout / 8, 0.5)
