"""Tables as rows: a feature for each categorical cell, and one for each number's bin."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from looseknit.errors import UsageError, quoted, suggestion
from looseknit.files.cells import Cells, Table, TablePart
from looseknit.files.columns import positions_of, shown
from looseknit.files.delimited import Delimited
from looseknit.files.header import MISSING, NO, YES, has_header, names_of
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.reading.blocks import Block, Job
from looseknit.fm.reading.cell_kernels import as_ids, as_numbers, id_of
from looseknit.fm.reading.schema import Columns
from looseknit.fm.rows import ALL_ONES, Rows, unless_ones


def open_table(path: Path, format: str, least: int = 2) -> Table:
    if format == "parquet":
        from looseknit.files.parquet import Parquet

        return Parquet(path)
    return Delimited(path, least)


def is_missing(column: Any) -> Array:
    return _is_among(column, MISSING)


def as_labels(column: Any, decimal_comma: bool) -> Array:
    labels = as_numbers(column, decimal_comma)
    if np.isnan(labels).any():
        labels[_is_among(column, YES)], labels[_is_among(column, NO)] = 1, 0
    return labels


class TableRows:
    def __init__(self, table: Table, columns: Columns, labelled: bool, keep: Sequence[str]) -> None:
        self._table, self._columns = table, columns
        self._header, names = self._find_names()
        self._targets = [name for name in (columns.label, columns.weight) if name and labelled]
        if columns.weight not in names:  # as test data often has none
            self._targets = self._targets[:1]
        self._needed = list(dict.fromkeys([*self._targets, *columns.categorical, *columns.numeric]))
        present = set(names)
        for name in self._needed:
            if name not in present:
                raise UsageError(
                    f"{table.path} has no column {quoted(name)}, which training had. "
                    f"It has: {', '.join(map(shown, names[:50]))}."
                    + suggestion(name, (shown(n) for n in names if n not in self._needed))
                )
        self._wanted = positions_of([*self._needed, *keep], names, table.path)
        self._bins = {
            name: np.array([id_of(f"{name}#{bin}") for bin in range(len(edges) + 1)], np.uint64)
            for name, edges in columns.numeric.items()
        }

    def jobs(self) -> Iterator[Job]:
        parts = self._table.parts(self._header, empty_rows=not self._targets)
        return (functools.partial(self._parse, part) for part in parts)

    def _find_names(self) -> tuple[bool, list[str]]:
        """Whether this file has a header, and the training's names for its columns."""
        columns, first = self._columns, self._table.first_row
        if columns.header:
            return True, names_of(self._table, header=True)
        if len(first) == len(columns.names):
            return has_header(self._table, columns.label, by_looks=False), columns.names
        if len(first) == len(columns.names) - 1:
            names = [name for name in columns.names if name != columns.label]
            return has_header(self._table, by_looks=False), names
        raise UsageError(
            f"{self._table.path} has {len(first)} columns, and training had {len(columns.names)}."
        )

    def _parse(self, part: TablePart) -> Block:
        cells = part.read(self._wanted)
        named = dict(zip(self._needed, cells.columns, strict=False))
        faults = dict(cells.broken)
        labels, weights = self._targets_of(named, cells, faults)
        features = [as_ids(named[name], name) for name in self._columns.categorical]
        features += [self._binned(name, named[name], faults) for name in self._columns.numeric]
        ids, filled = (np.stack(arrays, axis=1) for arrays in zip(*features, strict=True))
        bad = sorted(faults)
        labels[bad], weights[bad], filled[bad] = np.nan, 1, False
        starts = np.concatenate([[0], np.cumsum(filled.sum(axis=1))]).astype(np.int64)
        rows = Rows(labels, unless_ones(weights), starts, ids[filled], ALL_ONES)

        def place(row: int) -> str:
            return f"{self._table.path}, {cells.place(row)}"

        def describe(number: int) -> str:
            return f"{place(bad[number])}: {faults[bad[number]]}."

        kept = [column.to_pylist() for column in cells.columns[len(self._needed) :]]
        return Block(rows, part.position, len(bad), describe, kept, place)

    def _targets_of(
        self, named: dict[str, Any], cells: Cells, faults: dict[int, str]
    ) -> tuple[Array, Array]:
        labels, weights = np.zeros(cells.size), np.ones(cells.size)
        for name in self._targets:
            if name == self._columns.label:
                labels = as_labels(named[name], self._table.decimal_comma)
                _note(faults, np.isnan(labels), named[name], name, "a number, true or false")
            else:
                weights = as_numbers(named[name], self._table.decimal_comma)
                _note(faults, ~(weights >= 0), named[name], name, "a number, 0 or more")
        return labels.astype(np.float32), weights.astype(np.float32)

    def _binned(self, name: str, column: Any, faults: dict[int, str]) -> tuple[Array, Array]:
        numbers = as_numbers(column, self._table.decimal_comma)
        absent = np.isnan(numbers)
        if absent.any() and name not in self._columns.categorical:
            wanted = "a number. If the column is text, give it as --categorical"
            _note(faults, absent & ~is_missing(column), column, name, wanted)
        bins = np.searchsorted(self._columns.numeric[name], numbers, side="right")
        return self._bins[name][bins], ~absent


def _note(faults: dict[int, str], bad: Array, column: Any, name: str, wanted: str) -> None:
    for row in np.flatnonzero(bad).tolist():
        cause = f"{quoted(column[row].as_py())} in column {quoted(name)} is not {wanted}"
        faults.setdefault(row, cause)


def _is_among(column: Any, words: Sequence[str]) -> Array:
    found = pc.is_in(pc.ascii_lower(pc.ascii_trim_whitespace(column)), pa.array(words))
    return found.to_numpy(zero_copy_only=False)
