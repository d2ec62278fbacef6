"""All that a client is told when it joins. It holds no code."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from looseknit.federated.settings import RoundSettings
from looseknit.training.settings import Rate, StepSettings

PROTOCOL = 2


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
    files: dict[str, str]
    shapes: dict[str, str]
    step: StepSettings
    rounds: RoundSettings
    secure: bool
    privacy: Privacy | None
