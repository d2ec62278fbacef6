"""The table task's options, and what a run remembers of its table. Imports no torch."""

from typing import Annotated, Literal

from pydantic import Field, FiniteFloat

from looseknit.settings import Settings

Model = Literal["mlp", "linear"]
Kind = Literal["number", "date", "category"]

FEWEST_ROWS = 5
"""What fewer rows have is left out of a summary, since it could tell of one of them."""


class TableReading(Settings):
    label: str | None = None
    """The column to predict. Default: the one named label, class, target, outcome or y."""
    ignore: list[str] | None = None
    """Columns not to learn from. A column named as an id is left out anyway."""
    threshold: float | None = Field(None, gt=0, lt=1)
    """For a table with two classes: the probability above which a row is positive. Default: 0.5."""


class TableSettings(TableReading):
    model: str | None = None
    """mlp, which is a small neural network, or linear. Default: mlp."""
    label_type: Literal["classes", "number"] | None = None
    """For a table: what the label is.
    Default: classes, if the labels are words or up to 10 whole numbers."""
    labels: str | None = None
    """A file that lists the classes, one a line. Default: those in the data."""
    positive: str | None = None
    """For a table: the class that sensitivity is of. Default: of two classes, yes, 1 or the like,
    or else the rarer."""
    categorical: list[str] | None = None
    """For a table: columns to read as categories, such as codes that look like numbers."""
    numeric: list[str] | None = None
    """For a table: columns to read as numbers, whatever they look like."""


class TableColumns(Settings):
    """All that a site must know to summarise its rows. Names are in lower case."""

    label: str
    classes: list[str]
    """Empty if the label is a number."""
    codes: list[str]
    """What else the data may call each class. Empty if nothing."""
    kinds: dict[str, Kind]
    """Of the columns to learn from."""
    width: int | None
    """Of a table with no header, whose columns' names are their positions from 1."""

    def of_kind(self, *kinds: Kind) -> list[str]:
        """Sorted, since neither a file's order nor JSON's can be relied on."""
        return sorted(name for name, kind in self.kinds.items() if kind in kinds)


class Scaling(Settings):
    mean: FiniteFloat
    scale: Annotated[FiniteFloat, Field(ge=0)]
    """0 if all values were the same, and then only the gaps are learned from."""
    has_gaps: bool


class TableSpec(Settings):
    name: Literal["table"] = "table"
    model: Model
    columns: TableColumns
    rows: int = Field(ge=1)
    scalings: dict[str, Scaling]
    """Of numbers and dates, and of a label that is a number."""
    buckets: dict[str, list[int]]
    """Of each column of categories: those that its common categories are hashed to."""
    shares: list[Annotated[float, Field(gt=0, le=1)]]
    """Of the rows, for each class."""
    positive: str | None
    threshold: float = Field(gt=0, lt=1)
