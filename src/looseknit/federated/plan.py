"""All that a client is told when it joins. It holds no code."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from looseknit.federated.settings import RoundSettings
from looseknit.training.settings import Rate, StepSettings

PROTOCOL = 3
PROCESS_HEADER = "Looseknit-Process"
"""Random for each start of a client, and so it tells two users of one token apart."""


class Privacy(BaseModel):
    model_config = ConfigDict(frozen=True)

    clip: Rate
    noise: Rate
    """Its standard deviation, in clips."""
    rate: float = Field(gt=0, le=1)
    """Each client's chance to be in a round."""
    expected: Rate
    """Clients a round. The sum is divided by this, whoever came."""
    delta: float
    budget: float | None


class Plan(BaseModel):
    model_config = ConfigDict(frozen=True)

    protocol: int = PROTOCOL
    run: str
    """Differs from run to run."""
    task: dict[str, Any]
    digest: dict[str, str] = {}
    """Of a user's own task."""
    files: dict[str, str]
    shapes: dict[str, str]
    frozen: list[str] = []
    """The parameters that nobody trains."""
    step: StepSettings
    rounds: RoundSettings
    secure: bool
    fewest: int = Field(1, ge=1)
    """Clients whose updates may be combined. Under the secure sum, each client enforces it."""
    unit_tolerance: float = Field(0, ge=0)
    privacy: Privacy | None
