"""CSV and its kin: finding the separator and the header, and reading the rows below."""

import codecs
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
from looseknit.files.cells import Cells, TablePart
from looseknit.files.chunks import LONGEST_LINE, Chunk, first_chunk, read_chunks
from looseknit.files.columns import plain
from looseknit.files.quoting import UNCLOSED, requoted
from looseknit.files.texts import decoded
from looseknit.files.totals import holds_totals

_SPACES = " "
# Of two that fit as well, the earlier is taken.
_SEPARATORS = ["\t", "\x01", "::", "||", ";", ",", "|"]
_ALSO_IN_CELLS = [_SPACES, ":", "^", "~"]
_SAMPLED_ROWS = 200
_LONGEST_HEADER, _MOST_COLUMNS = 1 << 20, 1 << 15
_BLANK = ' \t\r\n"'
_OPEN_QUOTE = 'a cell opens with a quote (") that does not close before the next row'
_OTHER_HEADER = "it is the header again, with its columns in another order"
_TITLE_AGAIN = "it seems to be a title, above a header that comes again"

_Record = tuple[int, list[str]]
"""The number of the line that it ends on, and its cells."""


class Delimited:
    always_has_header = False

    def __init__(self, path: Path, least: int = 1) -> None:
        """A separator that cells often hold is tried if no other gives the `least` columns."""
        self.path, (text, long_line) = path, _opening(path)
        self._written, width, rows = _find_separator(text, _SEPARATORS)
        if width < least and (other := _find_separator(text, _ALSO_IN_CELLS))[1] > width:
            self._written, width, rows = other
        self._separator = _as_one_byte(self._written)
        self.decimal_comma = self._separator == ";"
        self.first_row: list[str] = []
        self._title_lines = self._header_lines = self._titles = 0
        in_title = True
        for end, row in rows:
            filled = sum(bool(cell.strip()) for cell in row)
            if len(row) == width and (2 * filled > width or filled > 1):
                self.first_row, self._header_lines = [cell.strip() for cell in row], end
                break
            in_title &= filled <= 1 and UNCLOSED not in row
            self._title_lines = end if in_title else self._title_lines
            self._titles += len(row) == width
        if (long_line and len(self.first_row) < least) or width > _MOST_COLUMNS:
            raise UsageError(
                f"{path}, line {self._header_lines if width > _MOST_COLUMNS else long_line}: a "
                f"table's header, or first row, may have 1 MB and {_MOST_COLUMNS:,} columns, and "
                "this has more. Check that it is a table, not transposed, with a row on each line."
            )
        if not self.first_row and text.strip("".join([_BLANK, *_SEPARATORS]).encode()):
            raise UsageError(f"{path} has no row that could be a header. Name each column in one.")

    def parts(self, header: bool, empty_rows: bool = False) -> Iterator[TablePart]:
        chunks = read_chunks(self.path, quoted=True) if self.first_row else ()
        for chunk, following in itertools.pairwise(itertools.chain(chunks, [None])):
            assert chunk is not None
            above, text = 0, chunk.text
            if chunk.number == 0:
                above = self._header_lines if header else self._title_lines
                text = b"".join(text.splitlines(keepends=True)[above:])
            if empty_rows and len(self.first_row) == 1:
                text = _with_empty_cells(text if following else text.rstrip(b"\r\n"))
            chunk = chunk._replace(text=b"\n" * above + text + b"\n")
            yield TablePart(
                chunk.number << 32, functools.partial(self._read, chunk, header, empty_rows)
            )

    def _read(self, chunk: Chunk, header: bool, empty_rows: bool, wanted: Sequence[int]) -> Cells:
        if not chunk.text.isascii():
            decoded(chunk)
        text = requoted(_separated(chunk.text, self._written), self._separator, len(self.first_row))
        columns, ragged = self._split(text)
        size = len(columns[0]) + len(ragged)
        broken = {record: cause for record, cause in ragged.items() if cause}
        places = np.delete(np.arange(size), list(ragged))
        empty = ~(is_data := _filled(columns))
        for row, in_order in self._headers_in(text, columns) if header else ():
            for above in range(max(row - self._titles, 0), row):
                if sum(bool(column[above].as_py().strip()) for column in columns) == 1:
                    broken[int(places[above])] = _TITLE_AGAIN
            is_data[row] = False
            broken |= {} if in_order else {int(places[row]): _OTHER_HEADER}
        filled = np.flatnonzero(is_data)
        if len(filled) and holds_totals(columns, filled[-1], self.decimal_comma, chunk.number > 0):
            broken[int(places[filled[-1]])] = "it holds the totals of the rows above, not data"
        records = places[is_data | empty] if empty_rows else places[filled]
        records = np.union1d(records, list(broken)) if broken else records
        columns = [columns[position] for position in wanted]
        if len(records) < size or broken:
            sound = pa.array(np.searchsorted(places, records), mask=np.isin(records, list(broken)))
            columns = [column.take(sound).fill_null("") for column in columns]

        def place(row: int) -> str:
            return f"line {chunk.line_at(0) + self._lines_before(text, int(records[row]))}"

        rows = np.searchsorted(records, list(broken)).tolist()
        return Cells(len(records), columns, dict(zip(rows, broken.values(), strict=True)), place)

    def _split(self, text: bytes) -> tuple[list[Any], dict[int, str]]:
        """Also returns the records of another width, each with a cause unless it is blank."""
        names, ragged = [str(position) for position in range(len(self.first_row))], {}

        def note(row: Any) -> str:
            cause = f"it has {row.actual_columns} cells, and the table has {len(names)} columns"
            cause = _OPEN_QUOTE if UNCLOSED in row.text else cause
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

    def _headers_in(self, text: bytes, columns: list[Any]) -> Iterator[tuple[int, bool]]:
        """The rows that repeat the header, as after `cat`, and whether each is in its order."""
        names = list(map(plain, self.first_row))
        if len(names) == 1 or max(self.first_row, key=len).encode().lower() not in text.lower():
            return
        rows, known = np.arange(len(columns[0])), pa.array(names)
        for column in columns:
            cells = pc.utf8_lower(pc.utf8_trim_whitespace(column.take(rows)))
            if not len(rows := rows[pc.is_in(cells, known).to_numpy(zero_copy_only=False)]):
                return
        for row in rows.tolist():
            if sorted(found := [plain(column[row].as_py()) for column in columns]) == sorted(names):
                yield row, found == names

    def _lines_before(self, text: bytes, record: int) -> int:
        start = 0
        for end, row in _records(text, self._separator):
            if row and (record := record - 1) < 0:
                break
            start = end
        return start


def _opening(path: Path) -> tuple[bytes, int | None]:
    """The first lines, up to one that is too long for a header, and the number of that one."""
    chunk = first_chunk(path, quoted=True)
    lines = chunk.text.split(b"\n") if len(chunk.text) > _LONGEST_HEADER else []
    long = next((n for n, line in enumerate(lines, 1) if len(line) > _LONGEST_HEADER), None)
    if long:
        chunk = chunk._replace(text=b"\n".join([*lines[: long - 1], b""]))
    decoded(chunk)
    return chunk.text, long


def _as_one_byte(written: str) -> str:
    return "\t" if written == _SPACES else "\x1f" if len(written) > 1 else written


def _separated(text: bytes, written: str) -> bytes:
    """With one byte between cells, and without the byte order marks of files that were joined."""
    if not text.isascii():
        text = text.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
    if written == _SPACES:
        lines = re.sub(rb"(?m)^#(?= *[A-Za-z])", b"", text).split(b"\n")  # as NumPy's headers begin
        return b"\n".join(b"\t".join(line.split()) for line in lines)
    return text.replace(written.encode(), _as_one_byte(written).encode())


def _with_empty_cells(text: bytes) -> bytes:
    """In a table of one column, a blank line is a row."""
    return re.sub(rb'(?m)^"(?:[^"]|"")*+"|^(?=\r?\n)', lambda found: found[0] or b'""', text)


def _filled(columns: list[Any]) -> Any:
    """Which rows have any text."""
    filled = np.zeros(len(columns[0]), bool)
    for column in columns:
        if not filled.all():
            filled |= pc.binary_length(pc.ascii_trim_whitespace(column)).to_numpy() > 0
    return filled


def _find_separator(text: bytes, choices: list[str]) -> tuple[str, int, list[_Record]]:
    """The one that gives most rows the same number of cells, that number, and the first rows."""
    best, found = 0.0, None
    for written in choices:
        has_lone_bars = written == "||" and b"|" in text.replace(b"||", b"")
        if best < 1 and written.encode() in text and not has_lone_bars:
            width, share = _usual_width(rows := _first_rows(text, written))
            if share > best and (share >= 0.5 or len(rows) < 10):
                best, found = share, (written, width, rows)
    return found or (",", 1, _first_rows(text, ","))


def _first_rows(text: bytes, written: str) -> list[_Record]:
    """Quotes are judged by the table's width, so that is first found with all of them trusted."""
    text, separator = _separated(text, written), _as_one_byte(written)

    def rows_of(text: bytes) -> list[_Record]:
        return list(itertools.islice(_records(text, separator), _SAMPLED_ROWS))

    rows = rows_of(text)
    return rows_of(requoted(text, separator, _usual_width(rows)[0])) if b'"' in text else rows


def _usual_width(rows: list[_Record]) -> tuple[int, float]:
    """With the share of rows that have it."""
    widths = Counter(len(row) for _, row in rows if "".join(row).strip())
    width, count = next(((w, n) for w, n in widths.most_common() if w > 1), (1, 0))
    return width, count / max(widths.total(), 1)


def _records(text: bytes, separator: str) -> Iterator[_Record]:
    csv.field_size_limit(2 * LONGEST_LINE)
    reader = csv.reader(
        io.TextIOWrapper(io.BytesIO(text), "utf-8", newline=""), delimiter=separator
    )
    return ((reader.line_num, row) for row in reader)
