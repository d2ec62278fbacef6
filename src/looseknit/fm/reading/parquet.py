"""Parquet, with its columns of lists."""

import functools
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from looseknit.files.cells import TablePart
from looseknit.files.parquet import Parquet
from looseknit.fm.reading.list_columns import lists_as_text
from looseknit.fm.reading.spreading import PASSED_PER_PART, spread

_SAMPLED_ROWS = 8192


class ParquetWithLists(Parquet):
    def __init__(self, path: Path, whole_floats: bool) -> None:
        """`whole_floats` is as in `Columns`."""
        super().__init__(path)
        self._whole_floats = whole_floats

    def spread_parts(self, header: bool, most: int) -> Iterator[TablePart]:
        """A group of rows can only be read from its start."""
        with self._opened() as file:
            sizes = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
            groups = spread([number for number, size in enumerate(sizes) if size], most)
            for group in groups:
                share, first = math.ceil(most / len(groups)), sum(sizes[:group])
                count = min(math.ceil(sizes[group] / _SAMPLED_ROWS), PASSED_PER_PART * share)
                wanted = spread(range(count), share)
                batches = file.iter_batches(_SAMPLED_ROWS, [group], use_threads=False)
                for number, batch in zip(range(wanted[-1] + 1), batches, strict=False):
                    if number in wanted:
                        yield TablePart(first, functools.partial(self._read, batch, first))
                    first += batch.num_rows

    def _as_text(self, batch: Any, position: int) -> Any:
        with suppress(pa.ArrowException):  # the column is then refused by name
            if (text := lists_as_text(batch.column(position))) is not None:
                return text
        column, text = batch.column(position), super()._as_text(batch, position)
        if self._whole_floats and column.type == pa.float64():
            numbers = column.to_numpy(zero_copy_only=False)
            whole = (abs(numbers) >= 1e10) & (abs(numbers) < 2**53) & (np.floor(numbers) == numbers)
            if whole.any():  # ids with a gap become floats, which Arrow writes with exponents
                digits = pa.array(np.where(whole, numbers, 0).astype(np.int64)).cast(pa.string())
                return pc.if_else(whole, digits, text)
        return text
