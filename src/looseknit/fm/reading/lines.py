"""The formats with a row a line: libsvm, libffm, adfea and Criteo's."""

import functools
import itertools
import re

import numpy as np

from looseknit.errors import quoted
from looseknit.files.chunks import Chunk
from looseknit.fm.kernels import parsers
from looseknit.fm.reading.blocks import Block
from looseknit.fm.rows import ALL_ONES, Rows, room_for, unless_ones

_DIALECTS = {"libsvm": parsers.LIBSVM, "libffm": parsers.LIBFFM, "adfea": parsers.ADFEA}
_DIALECTS |= {"by_field": parsers.LIBFFM_BY_FIELD}
_ENTRIES = {"libsvm": "index:value", "libffm": "field:index:value", "adfea": "id:group"}
_ENTRIES |= {"by_field": _ENTRIES["libffm"]}
_ROW = re.compile(rb"^[ \t]*[^\s#]", re.MULTILINE)
_WORD = re.compile(rb"[^ \t\n]*")


def parse_lines(chunk: Chunk, format: str, binned: bool, most_bad: int) -> Block:
    """Gives up once more than `most_bad` lines are bad. The format by_field is libffm whose ids
    are numbered within each field."""
    text = np.frombuffer(chunk.text, np.uint8)
    out = room_for(int(np.count_nonzero(text == ord("\n"))), entries=len(text) // 2 + 1)
    if format in _DIALECTS:
        parse = functools.partial(parsers.parse_pairs, dialect=_DIALECTS[format])
    else:
        parse = functools.partial(parsers.parse_criteo, labelled=format == "criteo", binned=binned)
    faults: list[tuple[int, int]] = []
    size = position = 0
    while position < len(text) and len(faults) <= most_bad:
        size, fault, position = parse(text, position, out, size)
        if fault != parsers.FINE:
            faults.append((fault, position))
            out.labels[size], out.weights[size], out.starts[size + 1] = np.nan, 1, out.starts[size]
            size, position = size + 1, chunk.text.index(b"\n", position) + 1
    entries = out.starts[size]
    rows = Rows(out.labels[:size], ALL_ONES, out.starts[: size + 1], out.keys[:entries], ALL_ONES)
    if format in _DIALECTS:
        weights, values = unless_ones(out.weights[:size]), unless_ones(out.values[:entries])
        rows = rows._replace(weights=weights, values=values)

    def describe(number: int) -> str:
        fault, position = faults[number]
        cause = _cause(chunk.text, fault, position, format)
        return f"{chunk.path}, line {chunk.line_at(position)}: {cause}"

    def place(row: int) -> str:
        start = next(itertools.islice(_ROW.finditer(chunk.text), row, None), None)
        return f"{chunk.path}, line {chunk.line_at(start.start() if start else 0)}"

    return Block(rows, chunk.number << 32, len(faults), describe, place=place)


def _cause(text: bytes, fault: int, position: int, format: str) -> str:
    line = text[text.rfind(b"\n", 0, position) + 1 : text.index(b"\n", position)].rstrip(b"\r")
    word = next(_WORD.finditer(text, position))[0].rstrip(b"\r")
    if b"\r" in line:
        return "lines end in a carriage return alone. Save the file with LF or CRLF."
    if fault == parsers.BAD_FIELD_COUNT:
        found, wanted = line.count(b"\t") + 1, parsers.CRITEO_FIELDS + (format == "criteo")
        return f"it has {found} fields between tabs, and {format} has {wanted}."
    if fault == parsers.BAD_INTEGER:
        return f"{quoted(word)} is not a whole number, as Criteo's first 13 features are."
    if fault == parsers.BAD_LABEL and format == "adfea":
        return f"{quoted(line)} does not begin with three numbers: line id, count and label."
    if fault == parsers.BAD_LABEL and position == 0 and b"\t" in line and word.isalpha():
        return f"{quoted(word)} is not a label. If this is a header, give --format tsv."
    if fault == parsers.BAD_LABEL and format == "criteo" and b"\t" not in line:
        return "it has no tabs, and so is not in Criteo's format."
    if fault == parsers.BAD_LABEL:
        wanted_label = "one number" if format == "criteo" else "a number, or number:weight"
        return f"{quoted(word)} is not a label. {_hint(word) or f'Write {wanted_label}.'}"
    return f"{quoted(word)} is not {_ENTRIES[format]}. {_hint(word)}".strip()


def _hint(word: bytes) -> str:
    if re.fullmatch(rb"([\d:]+:)?[-+]?\d+,\d+", word):
        return "Write decimals with a point."
    if re.fullmatch(rb"([\d:]+:)?[-+]?(nan|inf\w*|[\d.]+e\+?\d+)", word, re.IGNORECASE):
        return "Numbers must be finite, and below 3e38."
    if re.match(rb"\d{20}|-\d+:", word):
        return "An index is from 0 to 2**64 - 1."
    return ""
