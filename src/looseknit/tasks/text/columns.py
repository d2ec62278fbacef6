"""Tables of text: whether there is a header, and which columns are the label and the text."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from looseknit.errors import UsageError, quoted
from looseknit.files.columns import listed, plain, position_of, positions_of
from looseknit.files.delimited import Delimited
from looseknit.files.header import has_header, is_number, names_of
from looseknit.files.parquet import Parquet, is_parquet
from looseknit.tasks.text.settings import TextColumns

USUAL_LABELS = ("label", "labels", "class", "category", "target", "y")
USUAL_TEXTS = ("text", "sentence", "content", "message", "review", "tweet", "utterance", "comment")
_SAMPLED_ROWS = 2000


@dataclass(frozen=True)
class Sheet:
    path: Path
    cells: list[list[str]]
    """By column."""
    place: Callable[[int], str]
    has_header: bool
    names: tuple[str, ...]
    """With no header, the positions from 1."""

    def column(self, name: str) -> list[str]:
        return self.cells[position_of(name, self.names, self.path)]


def read_table(path: Path, given: TextColumns, empty_rows: bool = False) -> Sheet:
    table = Parquet(path, nested_as_json=True) if is_parquet(path) else Delimited(path)
    others = [*(given.text or ()), *(given.ignore or ())]
    header = has_header(table, given.label, others, (*USUAL_LABELS, *USUAL_TEXTS))
    cells: list[list[str]] = [[] for _ in table.first_row]
    starts, places = [], []
    for part in table.parts(header, empty_rows):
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

    names = names_of(table, header)
    return Sheet(path, cells, place, names != names_of(table, header=False), tuple(names))


def choose_columns(sheet: Sheet, given: TextColumns, labelled: bool) -> TextColumns:
    if not sheet.cells:
        raise UsageError(f"{sheet.path} has no rows.")
    names, path = sheet.names, sheet.path

    def named(columns: str | list[str] | None) -> list[str]:
        return [names[position_of(column, names, path)] for column in listed(columns, names)]

    if not labelled and len(names) == 1:
        if sheet.has_header and given.label and names[0] == plain(given.label):
            raise UsageError(f"{path} has no column of text, only the label {quoted(names[0])}.")
        return TextColumns(text=list(names))
    text = named(given.text)
    label = given.label if text and not labelled else next(iter(named(given.label)), None)
    taken = {*named(given.ignore), *text, label}
    free = [name for name in names if name and name not in taken]
    if label is None and labelled:
        free.remove(label := _guess_label(sheet, free))
    if labelled and label in text:
        raise UsageError(f"{quoted(label)} is both --label and --text.")
    return TextColumns(label=label, text=text or _guess_text(sheet, free))


def _samples(sheet: Sheet, names: list[str]) -> dict[str, list[str]]:
    positions = positions_of(names, sheet.names, sheet.path)
    return {name: sheet.cells[n][:_SAMPLED_ROWS] for name, n in zip(names, positions, strict=True)}


def _guess_label(sheet: Sheet, free: list[str]) -> str:
    found = [name for name in free if name in USUAL_LABELS]
    if not found and (not sheet.has_header or len(sheet.names) == 2):
        samples = _samples(sheet, free).items()
        found = [name for name, c in samples if any(c) and 2 * len(set(c)) <= len(c)]
    if len(found) != 1 or len(sheet.names) == 1:
        first = [column[0] for column in sheet.cells] if not sheet.has_header else sheet.names
        raise UsageError(
            f"{sheet.path}: give --label, the column of classes, by name or by position from 1. "
            f"The first row is {quoted(' | '.join(first))}."
        )
    return found[0]


def _guess_text(sheet: Sheet, free: list[str]) -> list[str]:
    samples = _samples(sheet, free)
    wordy = [n for n, c in samples.items() if 2 * sum(map(is_number, c)) <= len(c)]
    if not wordy:
        raise UsageError(
            f"{sheet.path} has no column of text. Check its separator, or give --text."
        )
    if not sheet.has_header:
        return wordy
    usual = [name for name in wordy if name in USUAL_TEXTS]
    return [max(usual or wordy, key=lambda name: sum(map(len, samples[name])))]
