"""Telling the quotes that enclose a table's cell from those that are part of its text."""

import re

import pyarrow as pa
import pyarrow.compute as pc

UNCLOSED = "\x1eunclosed\x1e"
"""Stands in a row of a CSV whose quote is left open."""

_CSV_SEPARATORS = b",;"
_NOT_CHANCE = 10
"""A CSV's cell may hold lines that look like rows, but not with this many separators in all."""


def requoted(text: bytes, separator: str, width: int) -> bytes:
    """The same lines, in which no stray quote takes in the rows below it.

    With commas and semicolons, quoting is the rule, so an open quote is a fault: its row gets
    `UNCLOSED` and too many cells. With other separators, as in most TSV, it is a plain character.
    """
    if b'"' not in text or _has_simple_cells(text, separator):
        return text
    mark, ends = separator.encode(), re.escape(separator).encode() + rb"\r\n"
    is_csv = mark in _CSV_SEPARATORS
    # A CSV's cell may go on after its closing quote, and loses the quotes.
    after = rb"[^%b]*+" % ends if is_csv else rb" *+(?=[%b])" % ends
    harmless = re.compile(rb'(?:[^"]++|(?<=[^%b])"|"(?:[^"\n]++|"")*+"%b)*+' % (ends, after))
    enclosed = re.compile(rb'"(?:[^"]++|"")*+" *+(?=[%b])' % ends)
    stray = re.compile(rb"[^\n]*+" if is_csv else rb"[^%b]*+" % ends)
    pieces, done, at = [], 0, 0
    while (at := next(harmless.finditer(text, at)).end()) < len(text):
        if cell := enclosed.match(text, at):
            lines = text[text.rfind(b"\n", 0, at) + 1 : text.index(b"\n", cell.end())].split(b"\n")
            if not _are_rows(lines, mark, width, least=_NOT_CHANCE if is_csv else 1):
                at = cell.end()
                continue
        cell = next(stray.finditer(text, at))
        plain = b'"%b"' % cell[0].replace(b'"', b'""')
        pieces += [text[done:at], UNCLOSED.encode() + mark * width if is_csv else plain]
        done = at = cell.end()
    return b"".join([*pieces, text[done:]])


def _has_simple_cells(text: bytes, separator: str) -> bool:
    """Whether each quoted cell closes at its end, on its line. RE2 is quick, and frees the GIL."""
    ends = rf"\x{ord(separator):02x}\r\n"
    cells = rf'\A(?:(?:"(?:[^"\n]|"")*"|[^"{ends}][^{ends}]*)?[{ends}])*\z'
    return bool(pc.match_substring_regex(pa.scalar(text, pa.large_binary()), cells).as_py())


def _are_rows(lines: list[bytes], separator: bytes, width: int, least: int) -> bool:
    whole = [line.count(separator) == width - 1 for line in lines if line.strip()]
    return whole[0] and 2 * sum(whole) > len(whole) and sum(whole) * (width - 1) >= least
