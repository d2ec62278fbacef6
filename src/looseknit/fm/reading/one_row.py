"""One row from memory, with the features that it would have in a file."""

import bisect
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from looseknit.errors import UsageError, quoted
from looseknit.files.chunks import Chunk
from looseknit.files.columns import plain
from looseknit.files.header import MISSING
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.parsers import CRITEO_FIELDS
from looseknit.fm.reading.cell_kernels import (
    cell_as_seconds,
    ids_of_levels,
    row_as_ids,
    row_as_numbers,
)
from looseknit.fm.reading.formats import CRITEO
from looseknit.fm.reading.lines import parse_lines
from looseknit.fm.reading.python_cells import CellWriter
from looseknit.fm.reading.schema import Columns, Schema
from looseknit.fm.reading.times import A_TIME, TimeFeatures
from looseknit.fm.rows import ALL_ONES, Rows, joined, no_rows


def row_reader(schema: Schema) -> Callable[[Any], Rows]:
    return TableRow(schema.columns) if schema.columns else functools.partial(_line, schema)


def lines_as_rows(schema: Schema, rows: Iterable[Any]) -> Rows:
    """For the formats with a row a line. Labels are not kept."""
    whole = joined([no_rows(), *(_line(schema, row) for row in rows)])
    return whole._replace(labels=np.zeros_like(whole.labels), weights=ALL_ONES)


def _line(schema: Schema, row: Any) -> Rows:
    format: str = "libsvm" if schema.format == "rec" else schema.format
    if isinstance(row, Mapping) and format not in CRITEO:
        entries = (f"{_as_id(id, schema.by_field)}:{value}" for id, value in row.items())
        row, format = " ".join(["0", *entries]), "libsvm"
    if not isinstance(row, str) or "\n" in (row := row.rstrip("\r\n")):
        raise UsageError(
            f"This model was trained on {schema.format}. Give one such line, as a str: this is "
            f"{'several' if isinstance(row, str) else f'of type {type(row).__name__}'}."
        )
    format = "by_field" if schema.by_field else format
    if format in CRITEO:
        format = "criteo" if row.count("\t") >= CRITEO_FIELDS else "criteo_test"
    elif not row.strip() or (":" in row.split(maxsplit=1)[0] and not schema.weighted):
        row = f"0 {row}"
    chunk = Chunk(Path("The row"), 0, 0, f"{row}\n".encode(errors="replace"))
    block = parse_lines(chunk, format, schema.binned, most_bad=0)
    if block.bad or block.rows.size != 1:
        raise UsageError(block.describe(0) if block.bad else f"{quoted(row)} is not a row.")
    return block.rows


def _as_id(id: Any, by_field: bool) -> str:
    text = ":".join(map(str, id)) if by_field and isinstance(id, tuple) else str(id)
    if text.count(":") != by_field or not text.replace(":", "").strip().isdecimal():
        wanted = "a pair of integers, (field, id)" if by_field else "an integer, 0 or more"
        raise UsageError(f"The id {quoted(text)}, of type {type(id).__name__}, is not {wanted}.")
    return text


class TableRow:
    def __init__(self, columns: Columns, features: set[str] | None = None) -> None:
        """With `features`, it reads only those."""
        used = {*columns.features, columns.label, columns.weight}
        self._names = [*columns.names, *(name for name in columns.partitions if name in used)]
        self._columns = columns = columns if features is None else columns.only(features)
        writers = {name: CellWriter(name, columns) for name in columns.features}
        self._words, self._numbers, self._lists = (
            [(name, writers[name]) for name in names]
            for names in (columns.categorical, columns.numeric, columns.multi_valued)
        )
        self._prefixes = [f"{name}=".encode() for name in columns.categorical]
        self._bins = [
            (name, edges, ids_of_levels(f"{name}#", len(edges) + 1).tolist())
            for name, edges in columns.numeric.items()
        ]
        self._times = [(n, writers[n], TimeFeatures(n, how)) for n, how in columns.times.items()]

    def __call__(self, row: Any) -> Rows:
        named, prefixes = self._named(row), self._prefixes
        try:
            words, numbers = (
                [writer.cell(named[name]).encode(errors="replace") for name, writer in writers]
                for writers in (self._words, self._numbers)
            )
            for name, writer in self._lists:
                values = [value.encode(errors="replace") for value in writer.values(named[name])]
                words, prefixes = words + values, prefixes + [f"{name}=".encode()] * len(values)
            timed = [ids for time in self._times for ids in _timed(*time, named)]
        except KeyError as error:
            raise UsageError(
                f"The row has no {quoted(error.args[0])}, which training had."
            ) from None
        keys = np.concatenate([row_as_ids(prefixes, words), self._binned(numbers), *timed])
        return Rows(np.zeros(1, np.float32), ALL_ONES, np.array([0, len(keys)]), keys, ALL_ONES)

    def _binned(self, cells: list[bytes]) -> Array:
        binned = []
        for (name, edges, ids), cell, x in zip(
            self._bins, cells, row_as_numbers(cells).tolist(), strict=True
        ):
            if not math.isnan(x):
                binned.append(ids[bisect.bisect_right(edges, x)])
            elif name not in self._columns.categorical:
                _require_missing(cell, name, "a number")
        return np.array(binned, np.uint64)

    def _named(self, row: Any) -> dict[str, Any]:
        if hasattr(row, "items"):
            return {
                plain(name if type(name) is str else _as_name(name)): cell
                for name, cell in row.items()
            }
        if isinstance(row, str | bytes | set) or not isinstance(row, Iterable):
            raise UsageError("This model was trained on a table. Give a dict or a list of cells.")
        cells, names = list(row), self._names
        if len(cells) == len(names) - 1:
            names = [name for name in names if name != self._columns.label]
        if len(cells) != len(names):
            raise UsageError(f"The row has {len(cells)} cells, and training had {len(names)}.")
        return dict(zip(names, cells, strict=True))


def _as_name(name: object) -> str:
    return name.decode(errors="replace") if isinstance(name, bytes) else str(name)


def _timed(name: str, writer: CellWriter, time: TimeFeatures, named: dict[str, Any]) -> list[Array]:
    cell = writer.cell(named[name]).encode(errors="replace")
    if not math.isnan((seconds := cell_as_seconds(cell, time.digits))[0]):
        return time.ids(seconds)
    _require_missing(cell, name, A_TIME)
    return []


def _require_missing(cell: bytes, name: str, wanted: str) -> None:
    if plain(cell.decode()) not in MISSING:
        raise UsageError(f"{quoted(cell)} in column {quoted(name)} is not {wanted}.")
