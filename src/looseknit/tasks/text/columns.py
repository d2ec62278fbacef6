"""Tables of text: whether there is a header, and which columns are the label and the text."""

from pathlib import Path

from looseknit.errors import UsageError, quoted
from looseknit.files.columns import plain, positions_of
from looseknit.files.header import has_header, is_number
from looseknit.files.sheet import Sheet, open_table, read_sheet
from looseknit.tasks.classes import USUAL_LABELS
from looseknit.tasks.text.settings import TextColumns

USUAL_TEXTS = ("text", "sentence", "content", "message", "review", "tweet", "utterance", "comment")
_SAMPLED_ROWS = 2000


def read_table(path: Path, given: TextColumns, empty_rows: bool = False) -> Sheet:
    table = open_table(path)
    others = [*(given.text or ()), *(given.ignore or ())]
    header = has_header(table, given.label, others, (*USUAL_LABELS, *USUAL_TEXTS))
    return read_sheet(table, header, empty_rows)


def choose_columns(sheet: Sheet, given: TextColumns, labelled: bool) -> TextColumns:
    if not sheet.cells:
        raise UsageError(f"{sheet.path} has no rows.")
    names, path, named = sheet.names, sheet.path, sheet.named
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
    samples = (sheet.cells[position][:_SAMPLED_ROWS].to_pylist() for position in positions)
    return dict(zip(names, samples, strict=True))


def _guess_label(sheet: Sheet, free: list[str]) -> str:
    found = [name for name in free if name in USUAL_LABELS]
    if not found and (not sheet.has_header or len(sheet.names) == 2):
        samples = _samples(sheet, free).items()
        found = [name for name, c in samples if any(c) and 2 * len(set(c)) <= len(c)]
    if len(found) != 1 or len(sheet.names) == 1:
        first = sheet.names if sheet.has_header else [column[0].as_py() for column in sheet.cells]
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
