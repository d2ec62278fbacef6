"""The options for checkpoints and lost workers. Imports no torch."""

from pydantic import Field

from looseknit.cluster.limits import CHECKPOINT_SECONDS, PATIENCE_SECONDS, SILENCE_SECONDS
from looseknit.settings import Settings


class FaultSettings(Settings):
    """These may change when a run resumes."""

    checkpoint_seconds: float = Field(CHECKPOINT_SECONDS, gt=0, allow_inf_nan=False)
    """The longest time between checkpoints."""
    checkpoint_epochs: int = Field(1, ge=1)
    """Also save after every so many epochs."""
    timeout: float = Field(SILENCE_SECONDS, ge=1, allow_inf_nan=False)
    """Seconds without a heartbeat after which a worker counts as lost."""
    patience: float = Field(PATIENCE_SECONDS, ge=1, allow_inf_nan=False)
    """Seconds that all the others wait for a worker that is alive but does nothing."""
