"""An estimator's X as a table, read as `train fm` would read the same cells from a file."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse

from looseknit.errors import UsageError, quoted
from looseknit.files.cells import TablePart
from looseknit.files.columns import plain
from looseknit.fm.data.row_buffer import RowBuffer
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.reading.cell_kernels import ROUNDED
from looseknit.fm.reading.column_types import choose_columns
from looseknit.fm.reading.kinds import FoundKinds, add_kinds, with_kinds
from looseknit.fm.reading.parquet import ParquetWithLists
from looseknit.fm.reading.python_cells import CellWriter, is_gap
from looseknit.fm.reading.roles import NAME_OF_A_THING, NAME_OF_AN_ID
from looseknit.fm.reading.schema import Columns
from looseknit.fm.reading.spreading import spread
from looseknit.fm.reading.tables import TableRows
from looseknit.fm.rows import Rows
from looseknit.fm.settings import ColumnSettings

_PART_ROWS, _SEGMENT_BYTES = 1 << 16, 1 << 24
_DENSE_SHARE = 0.25
"""Counts, as of words, are mostly 0, and ids are not."""


def needs_encoding(X: Any) -> bool | None:
    """Whether X has anything but magnitudes: text, categories, times, ids, or gaps in a frame.

    None if it has whole numbers that may be either, and that a matrix could hold.
    """
    if scipy.sparse.issparse(X) or hasattr(X, "sparse"):  # pandas' has that only if it is
        return False
    if _is_frame(X):
        named = _named_columns(X)
        if not all(_is_number(column.type) for column in named.values()):
            return True
        columns = list(map(_as_floats, named.values()))
        if not all(map(_fits_a_matrix, columns)):
            return True
        whole = [n for n, one in zip(named, columns, strict=True) if _is_whole_beyond_one(one)]
        if any(NAME_OF_AN_ID.search(name) or NAME_OF_A_THING.search(name) for name in whole):
            return True
        return None if whole else False
    cells = np.asarray(X)
    if cells.ndim != 2 or cells.dtype.kind not in "iufOUS":
        return False
    if cells.dtype.kind in "OUS":
        if cells.dtype.kind != "O" or any(isinstance(c, str) or is_gap(c) for c in cells.flat):
            return True
        cells = cells.astype(np.float64)
    filled = [np.mean(column != 0) for column in cells.T if _is_whole_beyond_one(column)]
    if not filled or np.mean(filled) <= _DENSE_SHARE:
        return False
    return None if _fits_a_matrix(cells) else True


class MemoryTable(ParquetWithLists):
    """With Parquet's types, and its way to write them as text."""

    def __init__(self, X: Any) -> None:
        named = _named_columns(X)
        self.path, self._nested_as_json, self._whole_floats = Path("X"), False, True
        self.first_row, self._columns = list(named), list(map(_decoded, named.values()))
        self.has_names = _has_names(X)
        self._categories = [n for n, column in named.items() if pa.types.is_dictionary(column.type)]
        self._given, self._X = list(named.values()), X
        if not self._columns or not len(self._columns[0]):
            raise UsageError("X has no rows, or no columns.")
        self.size = len(self._columns[0])

    def parts(self, header: bool, empty_rows: bool = False) -> Iterator[TablePart]:
        for first in range(0, self.size, _PART_ROWS):
            part = [column[first : first + _PART_ROWS] for column in self._columns]
            batch = pa.record_batch(part, self.first_row)
            yield TablePart(first, functools.partial(self._read, batch, first))

    def spread_parts(self, header: bool, most: int) -> Iterator[TablePart]:
        return iter(spread(list(self.parts(header)), most))

    def choose_columns(
        self,
        labels: Array,
        label: object,
        categorical: Sequence[str | int],
        numeric: Sequence[str | int],
        begins_a_stream: bool,
    ) -> Columns:
        """`label` is the name for the labels' column in files, unless a column of X has it."""
        names, own = [plain(name) for name in self.first_row], (self.first_row, self._columns)
        wishes = [label, "label", "y"] if self.has_names else []
        free = (plain(w) for w in wishes if isinstance(w, str) and plain(w) not in ("", *names))
        name = next(free, str(len(names) + 1))
        amounts = list(map(self._name_of, numeric))
        codes = [*map(self._name_of, categorical)]
        codes += [n for n in map(plain, self._categories) if n not in amounts]
        self.first_row, self._columns = [*own[0], name], [*own[1], pa.array(labels)]
        try:
            given = ColumnSettings(label=name, categorical=codes, numeric=amounts)
            chosen = choose_columns(self, given, begins_a_stream=begins_a_stream)
        finally:
            self.first_row, self._columns = own
        return chosen.model_copy(update={"header": self.has_names})

    def training_rows(self, columns: Columns) -> tuple[Rows, Columns]:
        """With labels of 0. The columns gain the kinds of these cells."""
        rows, found = self._rows(columns, training=True)
        given = zip(map(plain, self.first_row), self._given, strict=True)
        add_kinds(found, {name: ROUNDED for name, column in given if _may_be_rounded(column)})
        return rows, with_kinds(columns, found)

    def rows(self, columns: Columns) -> Rows:
        """To score. An id of another type than in training is refused, as a saved run does."""
        rows = self._rows(columns, training=False)[0]
        names = map(plain, self.first_row)
        for name, column, own in zip(names, self._given, _own_columns(self._X)[1], strict=True):
            if name in columns.kinds:
                writer = CellWriter(name, columns)
                for value in _doubtful_values(column, own, writer):
                    writer.cell(value)
        return rows

    def _rows(self, columns: Columns, training: bool) -> tuple[Rows, FoundKinds]:
        """Columns go by their names, or if X has none, by their order."""
        trained = [name for name in columns.names if name != columns.label]
        if not (self.has_names and columns.header):
            if len(self.first_row) != len(trained):
                raise UsageError(
                    f"X has {len(self.first_row)} features, but the estimator is expecting "
                    f"{len(trained)} features as input."
                )
            self.first_row = trained
        buffer, named = (
            RowBuffer(np.uint64, _SEGMENT_BYTES),
            columns.model_copy(update={"header": True}),
        )
        found: FoundKinds = {}
        for job in TableRows(self, named, labelled=False, keep=[], training=training).jobs():
            if (block := job()).bad:
                raise UsageError(block.describe(0))
            buffer.add(block.rows)
            add_kinds(found, block.kinds)
        return buffer.finish(), found

    def _name_of(self, column: str | int) -> str:
        if isinstance(column, str):
            return plain(column)
        if not 0 <= column < len(self.first_row):
            raise UsageError(f"X has no column {column}. They count from 0.")
        return plain(self.first_row[column])


def _is_frame(X: Any) -> bool:
    return hasattr(X, "columns") and (hasattr(X, "iloc") or hasattr(X, "__arrow_c_stream__"))


def _has_names(X: Any) -> bool:
    return _is_frame(X) and (not hasattr(X, "iloc") or all(isinstance(n, str) for n in X.columns))


def _own_columns(X: Any) -> tuple[list[str], list[Any]]:
    """Without names they are numbered from 1, as in a file with no header."""
    if scipy.sparse.issparse(X):
        raise UsageError("X is sparse, and the estimator takes a table. Give a frame or an array.")
    if hasattr(X, "iloc") and _is_frame(X):
        names, columns = list(X.columns), [column for _, column in X.items()]
    elif _is_frame(X):
        table = pa.table(X)
        names, columns = table.column_names, [column.combine_chunks() for column in table.columns]
    else:
        # NumPy would make text, or floats, of every cell in lists of several types.
        cells = np.array(X, object) if isinstance(X, list | tuple) else np.asarray(X)
        if cells.ndim != 2:
            raise UsageError("X needs rows and columns. Reshape your data, as by X.reshape(1, -1).")
        columns = list(cells.T)
    if not _has_names(X):
        names = [str(position + 1) for position in range(len(columns))]
    return names, columns


def _named_columns(X: Any) -> dict[str, Any]:
    names, columns = _own_columns(X)
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise UsageError(f"X has two columns named {quoted(twice)}. Rename one.")
    return dict(zip(names, map(_as_arrow, columns), strict=True))


def _as_arrow(column: Any) -> Any:
    if isinstance(column, pa.Array):
        return column
    try:
        array = pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # cells of several types, as a file would hold them
        return pa.array([None if is_gap(cell) else str(cell) for cell in column])
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _decoded(column: Any) -> Any:
    """One missing value makes floats of a column of ids, and Arrow would write 1e+10."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_floating(column.type):
        numbers = _as_floats(column)
        absent = np.isnan(numbers)
        if _is_whole(numbers[~absent]):
            return pa.array(np.where(absent, 0, numbers).astype(np.int64), mask=absent)
    return column


def _doubtful_values(column: Any, own: Any, writer: CellWriter) -> Iterable[Any]:
    """Those that the writer might refuse. `own` is the column before Arrow took it."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        column = column.flatten()
    if pa.types.is_string(kind := column.type) or pa.types.is_large_string(kind):
        is_mixed = getattr(getattr(own, "dtype", None), "name", "") in ("object", "category")
        return (cell for cell in own if isinstance(cell, Real | np.bool_)) if is_mixed else ()
    if pa.types.is_integer(kind) and writer.takes_any_integer:
        return ()
    if pa.types.is_floating(kind):  # NumPy's scalars keep their precision
        return list(np.unique(column.to_numpy(zero_copy_only=False)))
    if pa.types.is_decimal(kind) and "fraction" in writer.kinds:
        return ()
    is_written_as_text = not _is_number(kind) and "text" in writer.kinds
    return () if is_written_as_text else column.unique().to_pylist()


def _may_be_rounded(column: Any) -> bool:
    """Whether it has floats too large to hold every integer."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary
    if not pa.types.is_floating(column.type):
        return False
    numbers = column.to_numpy(zero_copy_only=False)
    return bool((np.abs(np.spacing(numbers[np.isfinite(numbers)])) > 1).any())


def _is_number(kind: Any) -> bool:
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal
    return any(test(kind) for test in tests)


def _as_floats(column: Any) -> Array:
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _fits_a_matrix(numbers: Array) -> bool:
    return bool((np.abs(numbers) < np.finfo(np.float32).max).all())


def _is_whole(numbers: Array) -> bool:
    return bool(((numbers == np.round(numbers)) & (np.abs(numbers) < 2**63)).all())


def _is_whole_beyond_one(column: Array) -> bool:
    numbers = column[np.isfinite(column)]
    return bool((np.abs(numbers) > 1).any() and (numbers == np.round(numbers)).all())
