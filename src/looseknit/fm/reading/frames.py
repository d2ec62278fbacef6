"""Many rows from memory, a column at a time: a data frame, or lists of cells."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from looseknit.errors import UsageError, quoted
from looseknit.files.columns import plain
from looseknit.fm.reading.features import Faults, Features
from looseknit.fm.reading.list_columns import lists_as_text
from looseknit.fm.reading.lists import MARK
from looseknit.fm.reading.python_cells import CellWriter
from looseknit.fm.reading.schema import Columns
from looseknit.fm.rows import ALL_ONES, Rows


class Frame:
    """pandas', Arrow's or one that Arrow can take; a dict of columns; or a list of dicts."""

    def __init__(self, given: Any) -> None:
        if hasattr(given, "iloc") and hasattr(given, "columns"):
            pairs, self.size = list(given.items()), len(given)
        elif hasattr(given, "__arrow_c_stream__") and hasattr(given, "columns"):
            table = pa.table(given)
            pairs, self.size = list(zip(table.column_names, table.columns, strict=True)), len(table)
        else:
            pairs = list((given if isinstance(given, Mapping) else _by_column(given)).items())
            self.size = _common_length(pairs)
        self.columns: dict[str, Any] = {}
        self.twice: set[str] = set()
        for name, column in ((plain(str(name)), column) for name, column in pairs):
            self.twice |= {name} & self.columns.keys()
            self.columns[name] = column


class FrameReader:
    def __init__(self, columns: Columns) -> None:
        self._columns, self._features = columns, Features(columns)
        self._writers = {name: CellWriter(name, columns) for name in columns.features}

    def __call__(self, frame: Frame) -> Rows:
        for name in self._writers:
            if name not in frame.columns:
                raise UsageError(f"The frame has no column {quoted(name)}, which training had.")
            if name in frame.twice:
                raise UsageError(f"The frame has two columns named {quoted(name)}. Rename one.")
        named = {name: self._as_text(name, frame.columns[name]) for name in self._writers}
        faults: Faults = {}
        starts, keys = self._features.entries(named, frame.size, faults)
        if faults:
            raise UsageError(f"Row {min(faults) + 1}: {faults[min(faults)]}.")
        return Rows(np.zeros(frame.size, np.float32), ALL_ONES, starts, keys, ALL_ONES)

    def _as_text(self, name: str, column: Any) -> Any:
        """Arrow writes the usual types. The rest go cell by cell, as a row's do."""
        writer, is_list = self._writers[name], name in self._columns.multi_valued
        if (array := _as_arrow(column)) is not None:
            if self._may_cast(name, array.type):
                return array.cast(pa.string()).fill_null("")
            of_values = is_list and getattr(array.type, "value_type", None)
            is_usual = of_values and self._may_cast(name, of_values)
            if is_usual and (text := lists_as_text(array)) is not None:
                return text
            is_real = pa.types.is_floating(array.type)  # NumPy's scalars keep their precision
            column = array.to_numpy(zero_copy_only=False) if is_real else array.to_pylist()
        if is_list:
            return pa.array([MARK + MARK.join(writer.values(x)) for x in column], pa.string())
        return pa.array([writer.cell(x).encode(errors="replace") for x in column], pa.string())

    def _may_cast(self, name: str, kind: Any) -> bool:
        writer, columns = self._writers[name], self._columns
        if pa.types.is_floating(kind):
            return name in columns.numeric and name not in columns.categorical
        if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
            return name in columns.times
        is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
        return bool(is_text or (pa.types.is_integer(kind) and writer.takes_any_integer))


def _as_arrow(column: Any) -> Any:
    """None where Arrow might change a cell, as it makes 1 of True among integers."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if not isinstance(column, pa.Array):
        is_typed = getattr(getattr(column, "dtype", None), "name", "object") != "object"
        if not is_typed and set(map(type, column)) not in ({str}, {int}):
            return None
        try:
            array = pa.array(column if is_typed else list(column), from_pandas=is_typed)
        except (pa.ArrowException, OverflowError, UnicodeError):
            return None
        return _as_arrow(array)
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _by_column(rows: Any) -> dict[Any, list[Any]]:
    rows = list(rows) if isinstance(rows, Iterable) else [rows]
    if not all(isinstance(row, Mapping) and row.keys() == rows[0].keys() for row in rows):
        raise UsageError(
            'Give a data frame, a dict of columns such as {"item": [3, 7]}, or a list of dicts '
            "that have the same keys."
        )
    return {name: [row[name] for row in rows] for name in (rows[0] if rows else ())}


def _common_length(pairs: list[tuple[Any, Any]]) -> int:
    for name, column in pairs:
        if isinstance(column, str | bytes | Mapping | set) or not hasattr(column, "__len__"):
            raise UsageError(
                f"Column {quoted(str(name))} is of type {type(column).__name__}. Give a list, "
                "with a cell for each candidate."
            )
        if len(column) != len(pairs[0][1]):
            raise UsageError(
                f"Columns {quoted(str(pairs[0][0]))} and {quoted(str(name))} differ in length."
            )
    return len(pairs[0][1]) if pairs else 0
