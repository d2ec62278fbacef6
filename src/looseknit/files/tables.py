"""Writing a table, in the format and with the compression that its name asks for."""

import bz2
import csv
import functools
import gzip
import io
import itertools
import json
import lzma
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from looseknit.errors import UsageError, quoted
from looseknit.files.endings import require_ending
from looseknit.files.paths import replacing

Row = Sequence[object]

_COMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": lambda raw, mode: gzip.GzipFile("", mode, fileobj=raw),  # without the draft's name
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@]")
_NUMBER = re.compile(r" *[-+]([.,]?[0-9][0-9.,]*([eE][-+]?[0-9]+)?%?)? *")
"""Or a sign alone, which is no formula either."""


def require_table_name(path: Path) -> None:
    require_ending(path, "CSV", *_WRITERS, ending=_format_of(path))


def write_table(path: Path, header: Sequence[str], rows: Iterable[Row]) -> int:
    """Returns the number of rows."""
    require_table_name(path)
    write = _WRITERS.get(_format_of(path), _WRITERS[".csv"])
    compress, counter = _COMPRESSORS.get(path.suffix.lower(), lambda raw, _: raw), itertools.count()
    with (
        replacing(path) as draft,
        draft.open("wb") as raw,
        io.TextIOWrapper(compress(raw, "wb"), "utf-8", "surrogateescape", newline="") as file,
    ):
        write(file, header, (row for row, _ in zip(rows, counter, strict=False)))
    return next(counter)


def write_records(path: Path, records: Iterable[Mapping[str, object]]) -> int:
    """The first one's keys are the header."""
    records = iter(records)
    first = list(itertools.islice(records, 1))
    header = list(first[0]) if first else []

    def cells(record: Mapping[str, object]) -> Row:
        if record.keys() != first[0].keys():
            raise UsageError(f"One row has the columns {header}, and another {list(record)}.")
        return [record[name] for name in header]

    return write_table(path, header, map(cells, itertools.chain(first, records)))


def _format_of(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in _COMPRESSORS else path).suffix.lower()


def _write_delimited(file: IO[str], header: Row, rows: Iterable[Row], separator: str) -> None:
    cells = (map(_as_text, row) for row in itertools.chain([header], rows))
    csv.writer(file, delimiter=separator).writerows(cells)


def _as_text(cell: object) -> object:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    risky = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if risky else cell


def _write_json(file: IO[str], header: Sequence[str], rows: Iterable[Row], array: bool) -> None:
    for name in (name for name in header if header.count(name) > 1):
        raise UsageError(f"JSON cannot hold two columns named {quoted(name)}. Write a CSV.")
    file.write("[" if array else "")
    for number, row in enumerate(rows):
        text = json.dumps(dict(zip(header, map(_as_json, row), strict=True)))
        file.write(f"{',' if number else ''}\n{text}" if array else f"{text}\n")
    file.write("\n]\n" if array else "")


def _as_json(cell: Any) -> object:
    if cell is None or isinstance(cell, str | int | list | dict):
        return cell
    try:
        number = float(str(cell))  # a float32 keeps the digits that it has in a CSV
    except ValueError:
        return str(cell)
    return number if math.isfinite(number) else None


_WRITERS: dict[str, Callable[[IO[str], Sequence[str], Iterable[Row]], None]] = {
    ".csv": functools.partial(_write_delimited, separator=","),
    ".tsv": functools.partial(_write_delimited, separator="\t"),
    ".jsonl": functools.partial(_write_json, array=False),
    ".ndjson": functools.partial(_write_json, array=False),
    ".json": functools.partial(_write_json, array=True),
}
