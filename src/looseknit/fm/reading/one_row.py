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
from looseknit.fm.kernels.parsers import CRITEO_FIELDS
from looseknit.fm.reading.cell_kernels import id_of, row_as_ids, row_as_numbers
from looseknit.fm.reading.formats import CRITEO
from looseknit.fm.reading.lines import parse_lines
from looseknit.fm.reading.schema import Columns, Schema
from looseknit.fm.rows import ALL_ONES, Rows


def row_reader(schema: Schema) -> Callable[[Any], Rows]:
    return _TableRow(schema.columns) if schema.columns else functools.partial(_line, schema)


def _line(schema: Schema, row: Any) -> Rows:
    format: str = "libsvm" if schema.format == "rec" else schema.format
    if isinstance(row, Mapping) and format not in CRITEO:
        row, format = " ".join(["0", *(f"{id}:{value}" for id, value in row.items())]), "libsvm"
    if not isinstance(row, str) or "\n" in (row := row.rstrip("\r\n")):
        raise UsageError(f"This model was trained on {schema.format}. Give one such line.")
    if format in CRITEO:
        format = "criteo" if row.count("\t") >= CRITEO_FIELDS else "criteo_test"
    elif not row.strip() or (":" in row.split(maxsplit=1)[0] and not schema.weighted):
        row = f"0 {row}"
    chunk = Chunk(Path("The row"), 0, 0, f"{row}\n".encode(errors="replace"))
    block = parse_lines(chunk, format, schema.binned, most_bad=0)
    if block.bad or block.rows.size != 1:
        raise UsageError(block.describe(0) if block.bad else f"{quoted(row)} is not a row.")
    return block.rows


class _TableRow:
    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._prefixes = [f"{name}=".encode() for name in columns.categorical]
        self._bins = [
            (name, edges, [id_of(f"{name}#{bin}") for bin in range(len(edges) + 1)])
            for name, edges in columns.numeric.items()
        ]

    def __call__(self, row: Any) -> Rows:
        columns, named = self._columns, self._named(row)
        try:
            words, numbers = (
                [_as_cell(named[name]) for name in names]
                for names in (columns.categorical, columns.numeric)
            )
        except KeyError as error:
            raise UsageError(
                f"The row has no {quoted(error.args[0])}, which training had."
            ) from None
        binned = []
        for (name, edges, ids), cell, x in zip(
            self._bins, numbers, row_as_numbers(numbers).tolist(), strict=True
        ):
            if not math.isnan(x):
                binned.append(ids[bisect.bisect_right(edges, x)])
            elif name not in columns.categorical and plain(cell.decode()) not in MISSING:
                raise UsageError(f"{quoted(cell)} in column {quoted(name)} is not a number.")
        keys = np.concatenate([row_as_ids(self._prefixes, words), np.array(binned, np.uint64)])
        return Rows(np.zeros(1, np.float32), ALL_ONES, np.array([0, len(keys)]), keys, ALL_ONES)

    def _named(self, row: Any) -> dict[str, Any]:
        if hasattr(row, "items"):
            return {plain(str(name)): cell for name, cell in row.items()}
        if isinstance(row, str | bytes) or not isinstance(row, Iterable):
            raise UsageError("This model was trained on a table. Give a dict or a list of cells.")
        cells, names = list(row), self._columns.names
        if len(cells) == len(names) - 1:
            names = [name for name in names if name != self._columns.label]
        if len(cells) != len(names):
            raise UsageError(f"The row has {len(cells)} cells, and training had {len(names)}.")
        return dict(zip(names, cells, strict=True))


def _as_cell(value: object) -> bytes:
    absent = value is None or (isinstance(value, float) and math.isnan(value))
    return b"" if absent else str(value).encode(errors="replace")
