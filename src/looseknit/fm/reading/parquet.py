"""Parquet, with its columns of lists."""

from contextlib import suppress
from typing import Any

import pyarrow as pa

from looseknit.files.parquet import Parquet
from looseknit.fm.reading.list_columns import lists_as_text


class ParquetWithLists(Parquet):
    def _as_text(self, batch: Any, position: int) -> Any:
        with suppress(pa.ArrowException):  # the column is then refused by name
            if (text := lists_as_text(batch.column(position))) is not None:
                return text
        return super()._as_text(batch, position)
