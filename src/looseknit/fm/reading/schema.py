"""How a run turns files into rows. It is fixed by the first training, and stored with the model."""

from pydantic import BaseModel, ConfigDict, FiniteFloat

from looseknit.fm.settings import Format


class Columns(BaseModel):
    """Names are in lower case. A table with no header has the names 1, 2 and so on."""

    model_config = ConfigDict(frozen=True)

    names: list[str]
    header: bool
    label: str
    weight: str | None
    categorical: list[str]
    numeric: dict[str, list[FiniteFloat]]
    """The edges between each one's bins."""


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: Format
    """Of the first training file."""
    columns: Columns | None = None
    binned: bool = False
    """Whether Criteo's integers go into bins. DiFacto hashes them as text."""
    weighted: bool = False
    """Whether lines began with label:weight."""
