"""A table's rows, with its columns found by name and read as their kinds."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from looseknit.errors import UsageError, quoted, suggestion
from looseknit.files.columns import listed, plain, positions_of, shown
from looseknit.files.header import has_header
from looseknit.files.sheet import Sheet, open_table, read_sheet
from looseknit.tasks.classes import in_brief
from looseknit.tasks.table.settings import TableColumns, TableReading
from looseknit.tasks.table.values import Column, Floats, Words, key_of, words_of


@dataclass(frozen=True)
class TypedRows:
    files: list[Path]
    numbers: dict[str, Floats]
    """Dates too. A gap is NaN."""
    categories: dict[str, Words]
    labels: NDArray[Any]
    """Each row's number, or its class's position. 0 if the labels are not read."""

    @property
    def source(self) -> str:
        return ", ".join(map(str, self.files[:3])) + ", ..." * (len(self.files) > 3)


def sheet_of(path: Path, columns: TableColumns, labelled: bool) -> Sheet:
    """With the names that training had for its columns."""
    table, width = open_table(path), columns.width
    if width is None:
        return read_sheet(table, header=True, empty_rows=not labelled)
    names = [str(position + 1) for position in range(width)]
    if len(table.first_row) == width - 1 and not labelled and columns.label in names:
        names.remove(columns.label)
    if len(table.first_row) != len(names):
        raise UsageError(
            f"{path} has {len(table.first_row)} columns, and training had {width}, with no header."
        )
    header = has_header(table, columns.label if len(names) == width else None, by_looks=False)
    return replace(read_sheet(table, header, not labelled), names=tuple(names))


def sheet_in_memory(records: Sequence[Any]) -> Sheet:
    if not all(isinstance(record, Mapping) for record in records):
        raise UsageError(
            "A table's model takes a list of dicts, each with a row's cells by column."
        )
    rows = [{plain(str(name)): cell for name, cell in record.items()} for record in records]
    names = [name for name in rows[0] if all(name in row for row in rows)]
    texts = (["" if row[name] is None else str(row[name]) for row in rows] for name in names)
    cells = [
        pa.chunked_array([[x.encode(errors="replace") for x in c]], pa.string()) for c in texts
    ]
    return Sheet(Path("Python"), cells, lambda row: f"row {row + 1}", True, tuple(names))


def columns_in(sheet: Sheet, names: Sequence[str]) -> Callable[[str], Column]:
    """Gives any of those columns."""
    present = set(sheet.names)
    for name in (name for name in names if name not in present):
        raise UsageError(
            f"{sheet.path} has no column {quoted(name)}. It has: "
            f"{', '.join(map(shown, sheet.names[:50]))}."
            + suggestion(name, map(shown, present - set(names)))
        )
    positions = dict(zip(names, positions_of(names, sheet.names, sheet.path), strict=True))

    @functools.cache
    def has_decimal_commas() -> bool:
        found = (pc.match_substring_regex(cells, r"^\s*-?\d+,\d+\s*$") for cells in sheet.cells)
        return sheet.decimal_comma and any(pc.any(one).as_py() for one in found)

    def place(row: int) -> str:
        return f"{sheet.path}, {sheet.place(row)}"

    return lambda name: Column(name, sheet.cells[positions[name]], place, has_decimal_commas)


def read_rows(
    sheets: Sequence[Sheet], columns: TableColumns, labelled: bool, empty: Collection[str] = ()
) -> TypedRows:
    """The columns in `empty` count as gaps, and need not be there."""
    if not (size := sum(len(sheet.cells[0]) for sheet in sheets if sheet.cells)):
        raise UsageError(f"{sheets[0].path} has no rows.")
    needed = [name for name in columns.kinds if name not in empty] + [columns.label] * labelled
    files = [columns_in(sheet, needed) for sheet in sheets]
    numbers, categories = {}, {}
    for name, kind in columns.kinds.items():
        if kind == "category":
            parts = (
                [pa.repeat("", size)]
                if name in empty
                else [c for f in files for c in f(name).cells.chunks]
            )
            categories[name] = words_of(pa.chunked_array(parts, pa.string()))
        elif name in empty:
            numbers[name] = np.full(size, np.nan)
        else:
            read = Column.days if kind == "date" else Column.numbers
            numbers[name] = np.concatenate([read(file(name)) for file in files])
    labels = [_labels(file(columns.label), columns) for file in files if labelled]
    paths = [sheet.path for sheet in sheets]
    return TypedRows(
        paths, numbers, categories, np.concatenate(labels or [np.zeros(size, np.int64)])
    )


def read_as_given(
    sheets: Sequence[Sheet], columns: TableColumns, given: TableReading, labelled: bool
) -> TypedRows:
    """For files whose label has another name, or that have columns to be taken as gaps."""
    if given.label and labelled:
        columns = columns.model_copy(update={"label": sheets[0].named(given.label)[0]})
    ignored = {
        plain(name) if plain(name) in columns.kinds else sheets[0].named(name)[0]
        for name in listed(given.ignore, [*columns.kinds, *sheets[0].names])
    }
    return read_rows(sheets, columns, labelled, ignored)


def class_positions(columns: TableColumns) -> dict[str, int]:
    """By `key_of` their names and codes."""
    return {key_of(x): n for n, x in [*enumerate(columns.codes), *enumerate(columns.classes)]}


def _labels(column: Column, columns: TableColumns) -> NDArray[Any]:
    labels: NDArray[Any]
    if columns.classes:
        words, known = words_of(column.cells), class_positions(columns)
        labels = np.array([known.get(key, -1) for key in words.keys], np.int64)[words.codes]
        unread, wanted = labels < 0, f"one of the classes ({in_brief(columns.classes)})"
    else:
        labels = column.numbers()
        unread, wanted = np.isnan(labels), "a number"
    if unread.any():
        row = int(unread.argmax())
        raise UsageError(
            f"{column.place(row)}: the label {quoted(column.cells[row].as_py())} is not {wanted}. "
            "Mend it, or remove the row."
        )
    return labels
