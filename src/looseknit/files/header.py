"""Whether a table's first row names its columns. One rule for every task."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from looseknit.files.cells import Table
from looseknit.files.columns import plain

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "\\n")
YES, NO = ("true", "yes"), ("false", "no")

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?")
_SAMPLED_CELLS = 8000
_MOST_WORDS_IN_A_NAME = 2


def has_header(
    table: Table,
    label: str | None = None,
    others: Sequence[str] = (),
    usual: Collection[str] = (),
    by_looks: bool = True,
) -> bool:
    """`label` and `others` are the columns that the user gave, and `usual` are likely names.

    If nothing tells the first row from the rest, it is a header only `by_looks`: short words.
    """
    first = [plain(cell) for cell in table.first_row]
    given = [plain(column) for column in (label or "1", *others)]
    if table.always_has_header or not first:
        return True
    if not all(part.strip().isdecimal() for column in given for part in column.split(",")):
        return len(first) > 1 or first[0] in (*given, *usual)
    if _is_numbered(table):
        return any(map(_holds_no_whole_number, _below(table, first)))
    at = int(label) - 1 if label and label.isdecimal() and 0 < int(label) <= len(first) else None
    if at is not None and _is_value(first[at]):
        return False
    below = _below(table, first)
    if at is not None and below[at] and 2 * sum(map(_is_value, below[at])) > len(below[at]):
        return True
    if any(map(is_number, first)):
        return False
    if any(name in usual for name in first):
        return True
    named = [(name, column) for name, column in zip(first, below, strict=True) if name]
    if len(first) == 1 or any(name in column for name, column in named):
        return False
    return any(_stands_out(name, column) for name, column in named) or (
        by_looks and all(len(name.split()) <= _MOST_WORDS_IN_A_NAME for name in first)
    )


def names_of(table: Table, header: bool) -> list[str]:
    """With no header, a column's name is its position from 1."""
    if header and not _is_numbered(table):
        return [plain(cell) for cell in table.first_row]
    return [str(position + 1) for position in range(len(table.first_row))]


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(plain(cell)))


def _is_value(cell: str) -> bool:
    return is_number(cell) or cell in (*YES, *NO, *MISSING)


def _is_numbered(table: Table) -> bool:
    """As pandas heads columns that have no names: 0, 1, 2."""
    numbers = [str(position) for position in range(max(len(table.first_row), 2))]
    return not table.always_has_header and table.first_row == numbers


def _holds_no_whole_number(column: list[str]) -> bool:
    cells = [cell for cell in column if cell not in MISSING]
    return len(cells) > 1 and not any(cell.lstrip("-").isdecimal() for cell in cells)


def _stands_out(name: str, column: list[str]) -> bool:
    """As a word above numbers, or a stranger above a few values that all come often."""
    counts = Counter(cell for cell in column if cell not in MISSING)
    if name in MISSING or not counts:
        return False
    return all(map(is_number, counts)) or (len(counts) > 1 and min(counts.values()) >= 10)


def _below(table: Table, first: list[str]) -> list[list[str]]:
    """Some rows, by column. The first row is not among them, nor any copy of it."""
    rows = []
    if part := next(table.parts(header=False), None):
        cells, most = part.read(range(len(first))), max(_SAMPLED_CELLS // len(first), 10)
        sample = zip(*(map(plain, c[:most].to_pylist()) for c in cells.columns), strict=True)
        rows = [row for n, row in enumerate(sample) if n not in cells.broken and [*row] != first]
    return [[row[position] for row in rows] for position in range(len(first))]
