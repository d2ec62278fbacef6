"""A whole table in memory, as columns of text."""

import bisect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from looseknit.errors import UsageError
from looseknit.files.cells import Table
from looseknit.files.columns import listed, position_of
from looseknit.files.delimited import Delimited
from looseknit.files.header import names_of
from looseknit.files.parquet import Parquet, is_parquet


@dataclass(frozen=True)
class Sheet:
    path: Path
    cells: list[Any]
    """By column: pyarrow's arrays of strings, with no nulls."""
    place: Callable[[int], str]
    """Where a row is, such as "line 12"."""
    has_header: bool
    names: tuple[str, ...]
    """With no header, the positions from 1."""
    decimal_comma: bool = False

    def column(self, name: str) -> list[str]:
        return self.cells[position_of(name, self.names, self.path)].to_pylist()

    def named(self, columns: str | Sequence[str] | None) -> list[str]:
        """The names of the columns that an option gives."""
        names = self.names
        return [names[position_of(column, names, self.path)] for column in listed(columns, names)]


def open_table(path: Path) -> Table:
    return Parquet(path, nested_as_json=True) if is_parquet(path) else Delimited(path)


def read_sheet(table: Table, header: bool, empty_rows: bool = False) -> Sheet:
    chunks: list[list[Any]] = [[] for _ in table.first_row]
    starts, places = [0], []
    for part in table.parts(header, empty_rows):
        read = part.read(range(len(chunks)))
        for row, cause in sorted(read.broken.items()):
            raise UsageError(f"{table.path}, {read.place(row)}: {cause}.")
        starts.append(starts[-1] + read.size)
        places.append(read.place)
        for column, more in zip(chunks, read.columns, strict=True):
            column.append(more)

    def place(row: int) -> str:
        part = bisect.bisect_right(starts, row) - 1
        return places[part](row - starts[part])

    cells = [pa.chunked_array(column, pa.string()) for column in chunks]
    names = names_of(table, header)
    is_named = names != names_of(table, header=False)
    return Sheet(table.path, cells, place, is_named, tuple(names), table.decimal_comma)


def kept_cells(sheets: Iterable[Sheet], names: Sequence[str]) -> Callable[..., dict[str, str]]:
    """For `predict --keep`: from a row's number over all the sheets, to its cells."""
    columns: dict[str, list[str]] = {}
    for sheet in sheets:
        for name in dict.fromkeys(listed(names, sheet.names)):
            columns.setdefault(name, []).extend(sheet.column(name))
    return lambda number, _: {name: cells[number] for name, cells in columns.items()}
