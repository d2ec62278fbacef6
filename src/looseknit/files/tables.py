"""Writing tables."""

import csv
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from looseknit.files.paths import is_compressed, replacing

log = logging.getLogger(__name__)

_NOT_CSV = (".parquet", ".xlsx", ".json", ".jsonl", ".tsv")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_csv(path: Path, rows: Iterable[Mapping[str, object]]) -> int:
    """Returns the number of rows. The first row's keys are the header."""
    count = 0
    with _writing(path) as writer:
        for count, row in enumerate(rows, start=1):
            if count == 1:
                writer.writerow(row)
            writer.writerow(map(_as_text, row.values()))
    return count


def write_columns(
    path: Path, header: Sequence[str], parts: Iterable[Sequence[Sequence[object]]]
) -> int:
    """`write_csv`, for many rows: each part is a list of columns."""
    count = 0
    with _writing(path) as writer:
        writer.writerow(map(_as_text, header))
        for columns in parts:
            writer.writerows(zip(*(map(_as_text, column) for column in columns), strict=True))
            count += len(columns[0])
    return count


@contextmanager
def _writing(path: Path) -> Iterator[Any]:
    if is_compressed(path) or path.suffix.lower() in _NOT_CSV:
        log.warning("%s will hold plain CSV, whatever its name says.", path)
    with (
        replacing(path) as draft,
        draft.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        yield csv.writer(file)


def _as_text(cell: object) -> object:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    risky = isinstance(cell, str) and cell.startswith(_FORMULA_STARTS)
    return f"'{cell}" if risky and not str(cell)[1:].isdecimal() else cell
