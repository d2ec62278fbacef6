"""Writing tables."""

import csv
from collections.abc import Iterable, Mapping
from pathlib import Path

from looseknit.files.paths import replacing

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_csv(path: Path, rows: Iterable[Mapping[str, object]]) -> int:
    """Returns the number of rows. The first row's keys are the header."""
    count = 0
    with (
        replacing(path) as draft,
        draft.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        writer = csv.writer(file)
        for count, row in enumerate(rows, start=1):
            if count == 1:
                writer.writerow(row)
            writer.writerow(map(_as_text, row.values()))
    return count


def _as_text(cell: object) -> object:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    risky = isinstance(cell, str) and cell.startswith(_FORMULA_STARTS)
    return f"'{cell}" if risky and not str(cell)[1:].isdecimal() else cell
