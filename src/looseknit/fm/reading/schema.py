"""How a run turns files into rows. It is stored with the model, and later runs only add to it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, FiniteFloat

from looseknit.fm.settings import Format

Digits = Literal["epoch", "yyyymmdd", "yymmddhh", "spreadsheet"]
Cycle = Literal["hour", "weekday"]
CellKind = Literal["integer", "fraction", "boolean", "text", "padded", "rounded"]
"""Padded integers have zeros in front. Rounded ones are floats too large to hold every integer."""


class TimeColumn(BaseModel):
    model_config = ConfigDict(frozen=True)

    digits: Digits = "epoch"
    """What a plain number means."""
    cycles: list[Cycle] = []
    edges: list[FiniteFloat] = []
    """Between its periods, in seconds since 1970. With none, the period is not a feature."""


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
    multi_valued: dict[str, str] = {}
    """The separator of each one's values."""
    times: dict[str, TimeColumn] = {}
    kinds: dict[str, list[CellKind]] = {}
    """What the categories were, in every row of this run and those that it continues, so that a
    value of another type can be refused. A column that is not here takes any."""
    integer_lengths: dict[str, list[int]] = {}
    """How many digits those had that were not padded."""
    whole_floats: bool = False
    """Whether a typed 1e10 is the id 10000000000. In format 1 it was the text 1e+10."""
    partitions: list[str] = []
    """Columns that are not among `names`, but in the names of folders."""
    added: list[str] = []
    """Features that older files lack. In training, they are empty there."""
    ignored: list[str] = []
    """By the user, in this run or one that it continues."""
    left_out: dict[str, str] = {}
    """Columns that would not help with later rows, and why."""

    @property
    def features(self) -> list[str]:
        roles = [*self.categorical, *self.numeric, *self.multi_valued, *self.times]
        return list(dict.fromkeys(roles))

    def only(self, names: set[str]) -> "Columns":
        """With no other features."""
        update: dict[str, object] = {"categorical": [n for n in self.categorical if n in names]}
        for role in ("numeric", "multi_valued", "times", "kinds", "integer_lengths"):
            update[role] = {name: how for name, how in getattr(self, role).items() if name in names}
        return self.model_copy(update=update)


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: Format
    """Of the first training file."""
    columns: Columns | None = None
    binned: bool = False
    """Whether Criteo's integers go into bins. DiFacto hashes them as text."""
    weighted: bool = False
    """Whether lines began with label:weight."""
    by_field: bool = False
    """Whether libffm's ids are numbered within each field."""
