"""Parquet files, read as records or as the text that their CSV would hold."""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from looseknit.errors import UsageError
from looseknit.files.cells import Cells, TablePart
from looseknit.files.paths import plain_suffix, reading

_ROWS, _RECORDS = 8192, 64


def is_parquet(path: Path) -> bool:
    with reading(path) as file:
        return file.read(4) == b"PAR1" or plain_suffix(path) == ".parquet"


class Parquet:
    decimal_comma, always_has_header = False, True

    def __init__(self, path: Path, nested_as_json: bool = False) -> None:
        """Otherwise, reading a column of lists or the like is an error."""
        self.path, self._nested_as_json = path, nested_as_json
        with self._opened() as file:
            # pandas stores its index under such a name, and in a CSV under none.
            names = file.schema_arrow.names
            self.first_row = ["" if name.startswith("__index_level_") else name for name in names]

    def parts(self, header: bool, empty_rows: bool = False) -> Iterator[TablePart]:
        with self._opened() as file:
            first = 0
            for batch in file.iter_batches(_ROWS, use_threads=False):
                yield TablePart(first, functools.partial(self._read, batch, first))
                first += batch.num_rows

    def records(self, wanted: Callable[[str], bool]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each row with its place, few at a time. Columns that are not `wanted` hold None."""
        with self._opened() as file:
            blank = dict.fromkeys(file.schema_arrow.names)
            columns = list(filter(wanted, blank)) or None
            batches = file.iter_batches(_RECORDS, columns=columns, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                yield f"row {number}", blank | row

    def _read(self, batch: Any, first: int, wanted: Sequence[int]) -> Cells:
        columns = [self._as_text(batch, position) for position in wanted]
        return Cells(batch.num_rows, columns, {}, lambda row: f"row {first + row + 1}")

    def _as_text(self, batch: Any, position: int) -> Any:
        try:
            return batch.column(position).cast(pa.string()).fill_null("")
        except pa.ArrowException:
            if self._nested_as_json:
                values = batch.column(position).to_pylist()
                cells = (json.dumps(x, ensure_ascii=False, default=lambda _: None) for x in values)
                return pa.array(cells, pa.string())
            raise UsageError(
                f'{self.path}: column "{self.first_row[position]}" holds '
                f"{batch.column(position).type}, and not text or numbers. --ignore it."
            ) from None

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with reading(self.path) as file:
                yield pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 16)
        except (pa.ArrowException, UnicodeDecodeError) as error:
            raise UsageError(f"{self.path} is damaged, or is not Parquet: {error}") from None
