"""Texts and their labels, from files of any of the task's formats."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from looseknit.errors import UsageError, quoted
from looseknit.files.chunks import first_chunk
from looseknit.files.paths import list_folder, locate, plain_suffix
from looseknit.files.sheet import Sheet
from looseknit.files.splits import data_files
from looseknit.files.texts import is_json_lines, read_json_lines, read_lines
from looseknit.tasks.text.columns import choose_columns, read_table
from looseknit.tasks.text.settings import TextColumns

_MARKED = re.compile(r"<<<([^<>]*)>>>")
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__\S+")
# A label that a comma or a semicolon parts from the text is a table's cell.
_FASTTEXT_LINE = re.compile(rb"^__label__[^\s,;]+\s|[^,;\s] +__label__[^\s,;\"]+\s*$")
_SAMPLED_LINES = 100
_LISTS = re.compile(r"(labels?|mapping|class(es)?|vocab(_map_ids)?)(\.txt)?(\.(gz|bz2|xz))?")
_TEXT_WORD = re.compile(r"(?<![a-z])texts?(?![a-z])")


class Corpus(NamedTuple):
    """One file's."""

    path: Path
    texts: list[str]
    labels: list[str] | None
    place: Callable[[int], str]
    """Where a row is, such as "line 12"."""
    columns: TextColumns | None = None
    """Those that were read, if it has columns."""
    sheet: Sheet | None = None


def text_files(name: str) -> list[Path]:
    """Without the files of labels, which are read with their texts, or lists of classes."""
    if (files := data_files(name)) == [locate(name)]:
        return files
    paired = {stem for file in files for stem in _stems_of_labels(file)}
    files = [f for f in files if _stem(f) not in paired and not _LISTS.fullmatch(f.name.lower())]
    if not files:
        raise UsageError(f"{name} has lists of labels or classes, and no text.")
    return files


def read_corpus(path: Path, columns: TextColumns, labelled: bool) -> Corpus:
    suffix = plain_suffix(path)
    if suffix == ".parquet":
        return _from_sheet(read_table(path, columns, not labelled), columns, labelled)
    lines = first_chunk(path).text.lstrip().split(b"\n", _SAMPLED_LINES)[:_SAMPLED_LINES]
    first = lines[0].decode(errors="replace")
    if _is_fasttext(lines, has_columns=bool(columns.label or columns.text)):
        return _read_marked(path, _as_fasttext, "__label__NAME and a text")
    if suffix not in (".csv", ".tsv"):
        if is_json_lines(path):
            return _from_sheet(_read_json_lines(path), columns, labelled)
        if _MARKED.search(first):
            return _read_marked(path, _as_marked, "<<<label>>>text")
        if labels := _labels_beside(path):
            return _read_paired(path, labels if labelled else None)
        if not labelled and not first.startswith("PAR1") and "\t" not in first:
            return _read_paired(path, None)
    return _from_sheet(read_table(path, columns, not labelled), columns, labelled)


def _from_sheet(sheet: Sheet, given: TextColumns, labelled: bool) -> Corpus:
    chosen = choose_columns(sheet, given, labelled)
    cells = zip(*map(sheet.column, chosen.text or ()), strict=True)
    texts = [" ".join(filter(None, map(str.strip, row))) for row in cells]
    labels = sheet.column(chosen.label) if labelled and chosen.label else None
    return Corpus(sheet.path, texts, labels, sheet.place, chosen, sheet)


def _read_json_lines(path: Path) -> Sheet:
    records, places = [], []
    for place, record in read_json_lines(path):
        records.append({key.strip().lower(): value for key, value in record.items()})
        places.append(place)
    names = list(dict.fromkeys(key for record in records for key in record))[:1000]
    cells = [pa.array([_as_cell(record.get(name)) for record in records]) for name in names]
    return Sheet(path, cells, places.__getitem__, has_header=True, names=tuple(names))


def _as_cell(value: object) -> str:
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value)
    return text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair


def _read_marked(path: Path, parse: Callable[[str], tuple[str, str] | None], form: str) -> Corpus:
    texts, labels, numbers = [], [], []
    for number, line in enumerate(read_lines(path), start=1):
        if found := parse(line.removeprefix("\ufeff")):  # files that `cat` joined
            labels.append(found[0])
            texts.append(found[1].strip())
            numbers.append(number)
        elif line.strip():
            raise UsageError(f"{path}, line {number}: {quoted(line)} is not {form}.")
    return Corpus(path, texts, labels, lambda row: f"line {numbers[row]}")


def _as_marked(line: str) -> tuple[str, str] | None:
    marks = _MARKED.search(line)
    return (marks[1], line[marks.end() :]) if marks else None


def _is_fasttext(lines: list[bytes], has_columns: bool) -> bool:
    """With a tab after its label, a line is also a table's row, whose columns may be given."""
    found = (_FASTTEXT_LINE.search(line) for line in lines if b"__label__" in line)
    count = sum(not (has_columns and label[0].endswith(b"\t")) for label in found if label)
    return 2 * count > sum(bool(line.strip()) for line in lines)


def _as_fasttext(line: str) -> tuple[str, str] | None:
    """Several labels stay together, to be refused where classes are needed."""
    labels = dict.fromkeys(_FASTTEXT_LABEL.findall(line))
    return (" ".join(labels), _FASTTEXT_LABEL.sub("", line)) if labels else None


def _read_paired(path: Path, labels_path: Path | None) -> Corpus:
    texts = read_lines(path)
    labels = read_lines(labels_path) if labels_path else [""] * len(texts)
    lengths = [
        max((n for n, x in enumerate(lines, 1) if x.strip()), default=0)
        for lines in (texts, labels)
    ]
    if labels_path and lengths[0] != lengths[1]:
        raise UsageError(
            f"{path} has {lengths[0]} lines, and {labels_path} has {lengths[1]}. "
            "They must match, line for line."
        )
    rows = [
        n for n in range(lengths[0]) if not labels_path or texts[n].strip() or labels[n].strip()
    ]
    kept = [labels[row] for row in rows] if labels_path else None
    return Corpus(path, [texts[row] for row in rows], kept, lambda row: f"line {rows[row] + 1}")


def _labels_beside(path: Path) -> Path | None:
    if not (wanted := _stems_of_labels(path)):
        return None
    beside = (path.parent / entry.name for entry in list_folder(path.parent))
    return next((other for other in beside if _stem(other) in wanted), None)


def _stems_of_labels(path: Path) -> set[str]:
    return {_TEXT_WORD.sub(word, _stem(path)) for word in ("label", "labels")} - {_stem(path)}


def _stem(path: Path) -> str:
    return re.sub(r"(\.(txt|csv|tsv|md))?(\.(gz|bz2|xz))?$", "", path.name.lower())
