"""CSV and its kin: finding the separator and the header, and reading the rows below."""

import csv
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from looseknit.errors import UsageError
from looseknit.files.cells import Cells, Part
from looseknit.files.chunks import LONGEST_LINE, Chunk, first_chunk, read_chunks
from looseknit.files.texts import decoded
from looseknit.files.totals import holds_totals

_SEPARATORS = "\t;,|"
_SAMPLED_ROWS = 200
_BLANK = ' \t\r\n"'


class Delimited:
    always_has_header = False

    def __init__(self, path: Path) -> None:
        self.path, text = path, decoded(self._separated(first_chunk(path, quoted=True)))
        self._separator, width = _find_separator(text)
        self.decimal_comma = self._separator == ";"
        self.first_row: list[str] = []
        self._title_lines = self._header_lines = 0
        in_title = True
        for end, row in itertools.islice(_records(text, self._separator), _SAMPLED_ROWS):
            filled = sum(bool(cell.strip()) for cell in row)
            if len(row) == width and (2 * filled > width or filled > 1):
                self.first_row, self._header_lines = [cell.strip() for cell in row], end
                break
            in_title &= filled <= 1
            self._title_lines = end if in_title else self._title_lines
        if not self.first_row and text.strip(_BLANK + _SEPARATORS):
            raise UsageError(f"{path} has no row that could be a header. Name each column in one.")

    def parts(self, header: bool) -> Iterator[Part]:
        chunks = read_chunks(self.path, quoted=True) if self.first_row else ()
        for chunk in map(self._separated, chunks):
            if chunk.number == 0:
                lines = chunk.text.splitlines(keepends=True)
                above = self._header_lines if header else self._title_lines
                chunk = chunk._replace(text=b"\n" * above + b"".join(lines[above:]) + b"\n")
            yield Part(chunk.number << 32, functools.partial(self._read, chunk))

    def _separated(self, chunk: Chunk) -> Chunk:
        return chunk

    def _read(self, chunk: Chunk, wanted: Sequence[int]) -> Cells:
        if not chunk.text.isascii():
            decoded(chunk)
        columns, ragged = self._split(chunk.text)
        size = len(columns[0]) + len(ragged)
        broken = {record: cause for record, cause in ragged.items() if cause}
        places = np.delete(np.arange(size), list(ragged))
        if b'"' in chunk.text:
            broken |= dict.fromkeys(places[self._swallowing(columns)].tolist(), _OPEN_QUOTE)
        filled = np.flatnonzero(_filled(columns))
        if len(filled) and holds_totals(columns, filled[-1], self.decimal_comma, chunk.number > 0):
            broken[int(places[filled[-1]])] = "it holds the totals of the rows above, not data"
        records = np.union1d(places[filled], list(broken)).astype(np.int64)
        columns = [columns[position] for position in wanted]
        if len(records) < size or broken:
            sound = pa.array(np.searchsorted(places, records), mask=np.isin(records, list(broken)))
            columns = [column.take(sound).fill_null("") for column in columns]

        def place(row: int) -> str:
            return f"line {chunk.line_at(0) + self._lines_before(chunk, int(records[row]))}"

        rows = np.searchsorted(records, list(broken)).tolist()
        return Cells(len(records), columns, dict(zip(rows, broken.values(), strict=True)), place)

    def _split(self, text: bytes) -> tuple[list[Any], dict[int, str]]:
        """Also returns the records of another width, each with a cause unless it is blank."""
        names, ragged = [str(position) for position in range(len(self.first_row))], {}

        def note(row: Any) -> str:
            cause = f"it has {row.actual_columns} cells, and the table has {len(names)} columns"
            ragged[row.number - 1] = cause if row.text.strip(_BLANK + self._separator) else ""
            return "skip"

        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(text)),
            pyarrow.csv.ParseOptions(
                delimiter=self._separator, newlines_in_values=True, invalid_row_handler=note
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), check_utf8=False
            ),
        )
        return [column.combine_chunks() for column in table.columns], ragged

    def _swallowing(self, columns: list[Any]) -> Any:
        """The rows in which a quote that was left open has taken in what looks like another row."""
        found = np.zeros(len(columns[0]), bool)
        for column in columns:
            if pc.any(spans := pc.match_substring(column, "\n")).as_py():
                separators = pc.count_substring(column, self._separator).to_numpy()
                found |= spans.to_numpy(zero_copy_only=False) & (separators >= len(columns) - 1)
        return found

    def _lines_before(self, chunk: Chunk, record: int) -> int:
        start = 0
        for end, row in _records(chunk.text.decode(), self._separator):
            if row and (record := record - 1) < 0:
                break
            start = end
        return start


class Spaced(Delimited):
    """Any run of spaces and tabs separates two cells."""

    def _separated(self, chunk: Chunk) -> Chunk:
        text = (
            chunk.text if chunk.number else re.sub(rb"\A#(?= *[A-Za-z])", b"", chunk.text)
        )  # NumPy
        return chunk._replace(text=b"\n".join(b"\t".join(x.split()) for x in text.split(b"\n")))


_OPEN_QUOTE = 'a cell opens with a quote (") that does not close before the next row'


def _filled(columns: list[Any]) -> Any:
    """Which rows have any text."""
    filled = np.zeros(len(columns[0]), bool)
    for column in columns:
        if not filled.all():
            filled |= pc.binary_length(pc.ascii_trim_whitespace(column)).to_numpy() > 0
    return filled


def _find_separator(text: str) -> tuple[str, int]:
    """The one that gives most rows the same number of cells, and that number."""
    best = 0.0, ",", 1
    for separator in _SEPARATORS:
        rows = itertools.islice(_records(text, separator), _SAMPLED_ROWS)
        widths = Counter(len(row) for _, row in rows if "".join(row).strip())
        width, count = next(((w, n) for w, n in widths.most_common() if w > 1), (1, 0))
        share = count / max(widths.total(), 1)
        if share > best[0] and (share >= 0.5 or widths.total() < 10):
            best = share, separator, width
    return best[1:]


def _records(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each with the number of the line that it ends on."""
    csv.field_size_limit(2 * LONGEST_LINE)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
    return ((reader.line_num, row) for row in reader)
