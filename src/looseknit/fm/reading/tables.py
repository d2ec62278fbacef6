"""A table's file as rows, with their labels and weights."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from looseknit.errors import UsageError, quoted, suggestion
from looseknit.files.cells import Cells, TablePart
from looseknit.files.columns import positions_of, shown
from looseknit.files.header import NO, YES, has_header, names_of
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.reading.blocks import Block, Job
from looseknit.fm.reading.cell_kernels import TEXT, as_kinds, as_numbers
from looseknit.fm.reading.delimited import SampledDelimited
from looseknit.fm.reading.features import Faults, Features, is_among, is_missing, note
from looseknit.fm.reading.kinds import FoundKinds
from looseknit.fm.reading.list_columns import holds_lists, split
from looseknit.fm.reading.lists import MARK
from looseknit.fm.reading.partitions import partitions_of
from looseknit.fm.reading.schema import Columns
from looseknit.fm.reading.spreading import SampledTable
from looseknit.fm.rows import ALL_ONES, Rows, unless_ones


def open_table(path: Path, format: str, least: int = 2, whole_floats: bool = True) -> SampledTable:
    if format == "parquet":
        from looseknit.fm.reading.parquet import ParquetWithLists

        return ParquetWithLists(path, whole_floats)
    return SampledDelimited(path, least)


def as_labels(column: Any, decimal_comma: bool) -> Array:
    labels = as_numbers(column, decimal_comma)
    if np.isnan(labels).any():
        labels[is_among(column, YES)], labels[is_among(column, NO)] = 1, 0
    return labels


class NamedTable:
    """A file's columns by name: its own, and then those in the names of its folders."""

    def __init__(self, table: SampledTable, header: bool, own: list[str]) -> None:
        self.table, self.header, self.own = table, header, own
        self.partitions = {n: c for n, c in partitions_of(table.path).items() if n not in own}
        self.names = [*own, *self.partitions]

    @staticmethod
    def like(table: SampledTable, header: bool, names: list[str], label: str) -> "NamedTable":
        """As the table with that header, those names and that label was read."""
        width = len(table.first_row)
        if header:
            return NamedTable(table, True, names_of(table, header=True))
        if width == len(names):
            position = label if label in names else None
            return NamedTable(table, has_header(table, position, by_looks=False), names)
        if width == len(unlabelled := [name for name in names if name != label]):
            return NamedTable(table, has_header(table, by_looks=False), unlabelled)
        raise UsageError(f"{table.path} has {width} columns, and training had {len(names)}.")

    def read(self, part: TablePart, wanted: Sequence[str]) -> Cells:
        """A column that the file lacks is empty."""
        present = set(self.own)
        own = [name for name in wanted if name in present]
        cells = part.read(positions_of(own, self.own, self.table.path))
        found = dict(zip(own, cells.columns, strict=True))
        for name in set(wanted) - present:
            found[name] = pa.repeat(self.partitions.get(name, ""), cells.size)
        return cells._replace(columns=[found[name] for name in wanted])


class TableRows:
    def __init__(
        self,
        table: SampledTable,
        columns: Columns,
        labelled: bool,
        keep: Sequence[str],
        training: bool = False,
    ) -> None:
        self._table, self._columns, self._features = table, columns, Features(columns)
        self._training = training
        self._named = NamedTable.like(table, columns.header, columns.names, columns.label)
        self.names = names = self._named.names
        self._targets = [name for name in (columns.label, columns.weight) if name and labelled]
        if columns.weight not in names:  # as test data often has none
            self._targets = self._targets[:1]
        self._needed = list(dict.fromkeys([*self._targets, *columns.features]))
        present = {*names, *(columns.added if training else ())}
        for name in self._needed:
            if name not in present:
                may_go = training and labelled and name != columns.label
                raise UsageError(
                    f"{table.path} has no column {quoted(name)}, which training had. "
                    f"It has: {', '.join(map(shown, names[:50]))}."
                    + suggestion(name, (shown(n) for n in names if n not in self._needed))
                    + " Put it back under that name, or --ignore it." * may_go
                )
        self._kept = [names[position] for position in positions_of(keep, names, table.path)]

    def jobs(self) -> Iterator[Job]:
        parts = self._table.parts(self._named.header, empty_rows=not self._targets)
        return (functools.partial(self._parse, part) for part in parts)

    def _parse(self, part: TablePart) -> Block:
        cells = self._named.read(part, [*self._needed, *self._kept])
        named = dict(zip(self._needed, cells.columns, strict=False))
        faults = dict(cells.broken)
        labels, weights = self._targets_of(named, cells, faults)
        starts, keys = self._features.entries(named, cells.size, faults, self._table.decimal_comma)
        bad = sorted(faults)
        labels[bad], weights[bad] = np.nan, 1
        rows = Rows(labels, unless_ones(weights), starts, keys, ALL_ONES)

        def place(row: int) -> str:
            return f"{self._table.path}, {cells.place(row)}"

        def describe(number: int) -> str:
            return f"{place(bad[number])}: {faults[bad[number]]}."

        kept = list(map(_as_kept, cells.columns[len(self._needed) :]))
        kinds = _kinds_in(named, self._columns) if self._training else {}
        return Block(rows, part.position, len(bad), describe, kept, place, kinds)

    def _targets_of(
        self, named: dict[str, Any], cells: Cells, faults: Faults
    ) -> tuple[Array, Array]:
        labels, weights = np.zeros(cells.size), np.ones(cells.size)
        for name in self._targets:
            if name == self._columns.label:
                labels = as_labels(named[name], self._table.decimal_comma)
                note(faults, np.isnan(labels), named[name], name, "a number, true or false")
            else:
                weights = as_numbers(named[name], self._table.decimal_comma)
                note(faults, ~(weights >= 0), named[name], name, "a number, 0 or more")
        return labels.astype(np.float32), weights.astype(np.float32)


def _kinds_in(named: Mapping[str, Any], columns: Columns) -> FoundKinds:
    found = {}
    for name, known in columns.kinds.items():
        separator = columns.multi_valued.get(name)
        cells = split(named[name], separator)[0] if separator else named[name]
        bits = as_kinds(cells)
        if "text" not in known and (bits == TEXT).any():
            bits = bits[~is_missing(cells)]
        found[name] = int(np.bitwise_or.reduce(bits))
    return found


def _as_kept(column: Any) -> list[str]:
    cells: list[str] = column.to_pylist()
    return [cell[1:].replace(MARK, "|") for cell in cells] if holds_lists(column) else cells
