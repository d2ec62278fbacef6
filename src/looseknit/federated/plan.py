"""All that a client is told when it joins. It holds no code."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from looseknit.federated.settings import RoundSettings
from looseknit.tasks.table.settings import TableColumns
from looseknit.training.settings import Rate, StepSettings

PROTOCOL = 3
PROCESS_HEADER = "Looseknit-Process"
"""Random for each start of a client, and so it tells two users of one token apart."""
NO_MODEL = -1
"""In place of the model's round, while the sites agree on a table."""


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


class ExamplePrivacy(BaseModel):
    model_config = ConfigDict(frozen=True)

    clip: Rate
    """Of each example's gradient."""
    budget: float = Field(ge=0.02, le=1e6)
    delta: float = Field(gt=0, lt=1)


class Account(BaseModel):
    """How one site trains under `ExamplePrivacy`. No later plan changes it."""

    model_config = ConfigDict(frozen=True)

    terms: ExamplePrivacy
    examples: int
    """Their number, with noise. The true one decides nothing."""
    count_noise: float
    rate: float
    """Each example's chance to be in a step."""
    noise: float
    steps: int
    """In a round."""
    rounds: int
    """That the budget pays for."""
    spent: int = 0
    """Of those."""

    @property
    def batch(self) -> float:
        return self.rate * self.examples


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
    """The parameters that nobody trains, and the buffers that get no noise."""
    step: StepSettings
    rounds: RoundSettings
    secure: bool
    fewest: int = Field(1, ge=1)
    """Clients whose updates may be combined. Under the secure sum, each client enforces it."""
    unit_tolerance: float = Field(0, ge=0)
    privacy: Privacy | None
    """Of whole clients."""
    example_privacy: ExamplePrivacy | None = None
    columns: TableColumns | None = None
    """Of a table that the sites are yet to summarise. The plan with the model follows."""
    sums_scores: bool = False
    refuses_one_hot: bool = False
    """Whether a site stays out if its inputs are words, which the model's change would list."""

    @property
    def is_private(self) -> bool:
        """If so, nothing exact may be said of the clients' data."""
        return bool(self.privacy or self.example_privacy)

    @property
    def votes_on_units(self) -> bool:
        """A table's sites have done so before it has a model."""
        return bool(self.unit_tolerance) and self.task.get("name") != "table"

    @model_validator(mode="after")
    def _require_nothing_exact(self) -> "Plan":
        if self.is_private and (self.columns or self.sums_scores or self.votes_on_units):
            raise ValueError("a private plan asks for exact figures")
        return self


def survey_terms(plan: Plan) -> Plan:
    """A survey's answers travel as whole updates."""
    return plan.model_copy(update={"rounds": RoundSettings()})
