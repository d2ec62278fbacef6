"""Tables of text: whether there is a header, and which columns are the label and the text."""

import bisect
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from looseknit.errors import UsageError, quoted
from looseknit.files.columns import listed, plain, position_of
from looseknit.files.delimited import Delimited
from looseknit.files.parquet import Parquet, is_parquet
from looseknit.tasks.text.settings import TextColumns

_USUAL_LABELS = ("label", "labels", "class", "category", "target", "y")
_USUAL_TEXTS = ("text", "sentence", "content", "message", "review", "tweet", "utterance", "comment")
_NUMBER = re.compile(r"\s*[-+]?\d+([.,]\d+)?\s*")
_SAMPLED_ROWS = 2000


@dataclass(frozen=True)
class Sheet:
    path: Path
    cells: list[list[str]]
    """By column. They begin with the header, if there is one, until `names` are known."""
    place: Callable[[int], str]
    has_header: bool | None = None
    names: tuple[str, ...] = ()

    def column(self, name: str) -> list[str]:
        return self.cells[position_of(name, self.names, self.path)]


def read_table(path: Path) -> Sheet:
    table = Parquet(path) if is_parquet(path) else Delimited(path)
    cells = [[name] if table.always_has_header else [] for name in table.first_row]
    starts, places = [], []
    for part in table.parts(header=False):
        read = part.read(range(len(cells)))
        for row, cause in sorted(read.broken.items()):
            raise UsageError(f"{path}, {read.place(row)}: {cause}.")
        starts.append(len(cells[0]))
        places.append(read.place)
        for column, more in zip(cells, read.columns, strict=True):
            column += more.to_pylist()

    def place(row: int) -> str:
        part = bisect.bisect_right(starts, row) - 1
        return places[part](row - starts[part])

    return Sheet(path, cells, place, has_header=table.always_has_header or None)


def choose_columns(sheet: Sheet, given: TextColumns, labelled: bool) -> tuple[Sheet, TextColumns]:
    """Also returns the sheet with its names, and without its header."""
    if not sheet.cells:
        raise UsageError(f"{sheet.path} has no rows.")
    sheet = _named(sheet, given)
    names, path = sheet.names, sheet.path

    def named(columns: str | list[str] | None) -> list[str]:
        return [names[position_of(column, names, path)] for column in listed(columns, names)]

    if not labelled and len(names) == 1:
        if sheet.has_header and given.label and names[0] == plain(given.label):
            raise UsageError(f"{path} has no column of text, only the label {quoted(names[0])}.")
        return sheet, TextColumns(text=list(names))
    text = named(given.text)
    label = given.label if text and not labelled else next(iter(named(given.label)), None)
    free = [name for name in names if name and name not in (*named(given.ignore), *text, label)]
    if label is None and labelled:
        free.remove(label := _guess_label(sheet, free))
    if labelled and label in text:
        raise UsageError(f"{quoted(label)} is both --label and --text.")
    return sheet, TextColumns(label=label, text=text or _guess_text(sheet, free))


def _named(sheet: Sheet, given: TextColumns) -> Sheet:
    if not (sheet.has_header or _has_header(sheet, given)):
        names = tuple(str(position + 1) for position in range(len(sheet.cells)))
        return replace(sheet, names=names, has_header=False)
    names, cells = tuple(plain(c[0]) for c in sheet.cells), [c[1:] for c in sheet.cells]
    return Sheet(sheet.path, cells, lambda row: sheet.place(row + 1), True, names)


def _has_header(sheet: Sheet, given: TextColumns) -> bool:
    """A header has no numbers, and names nothing that is in its column."""
    first = [plain(column[0]) for column in sheet.cells]
    mentioned = [given.label or "1", *(given.text or ()), *(given.ignore or ())]
    if not all(part.strip().isdecimal() for name in mentioned for part in name.split(",")):
        return len(first) > 1 or first[0] in map(plain, (*mentioned, *_USUAL_TEXTS))
    if any(map(_NUMBER.fullmatch, first)):
        return False
    if any(name in first for name in (*_USUAL_LABELS, *_USUAL_TEXTS)):
        return True
    below = [list(map(plain, column[1:_SAMPLED_ROWS])) for column in sheet.cells]
    recurs = any(name in column for name, column in zip(first, below, strict=True) if name)
    return len(first) > 1 and not recurs and all(len(name.split()) <= 2 for name in first)


def _guess_label(sheet: Sheet, free: list[str]) -> str:
    found = [name for name in free if name in _USUAL_LABELS]
    if not found and (not sheet.has_header or len(sheet.names) == 2):
        samples = {name: sheet.column(name)[:_SAMPLED_ROWS] for name in free}
        found = [name for name, cells in samples.items() if 2 * len(set(cells)) <= len(cells)]
    if len(found) != 1 or len(sheet.names) == 1:
        first = [column[0] for column in sheet.cells] if not sheet.has_header else sheet.names
        raise UsageError(
            f"{sheet.path}: give --label, the column of classes, by name or by position from 1. "
            f"The first row is {quoted(' | '.join(first))}."
        )
    return found[0]


def _guess_text(sheet: Sheet, free: list[str]) -> list[str]:
    samples = {name: sheet.column(name)[:_SAMPLED_ROWS] for name in free}
    wordy = [
        n for n, c in samples.items() if 2 * sum(bool(_NUMBER.fullmatch(x)) for x in c) <= len(c)
    ]
    if not wordy:
        raise UsageError(
            f"{sheet.path} has no column of text. Check its separator, or give --text."
        )
    if not sheet.has_header:
        return wordy
    usual = [name for name in wordy if name in _USUAL_TEXTS]
    return [max(usual or wordy, key=lambda name: sum(map(len, samples[name])))]
