"""What a table of any format gives: parts that threads can read apart, as columns of text."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol


class Cells(NamedTuple):
    size: int
    columns: list[Any]
    """pyarrow arrays of strings with no nulls. A row that could not be split has empty cells."""
    broken: dict[int, str]
    """What is wrong with each such row."""
    place: Callable[[int], str]
    """Where a row is, such as "line 12". It may be slow."""


class TablePart(NamedTuple):
    position: int
    """Plus a row's number in the part, it is unique in the file."""
    read: Callable[[Sequence[int]], Cells]
    """Takes the positions of the columns wanted."""


class Table(Protocol):
    path: Path
    first_row: list[str]
    """The header, if there is one."""
    decimal_comma: bool
    """Whether 0,5 is a number here."""
    always_has_header: bool

    def parts(self, header: bool, empty_rows: bool = False) -> Iterator[TablePart]:
        """Rows whose cells are all empty teach nothing, but each needs its prediction."""
        ...
