"""Choosing a table's label, its classes, and the kind of each other column."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from looseknit.errors import UsageError, option, quoted
from looseknit.files.header import has_header
from looseknit.files.sheet import Sheet, open_table, read_sheet
from looseknit.tasks.classes import USUAL_LABELS, Classes, in_order, read_classes
from looseknit.tasks.table.rows import columns_in
from looseknit.tasks.table.settings import Kind, TableColumns, TableSettings
from looseknit.tasks.table.values import Column, words_of

_USUAL_LABELS = ({*USUAL_LABELS} - {"category"}) | {"outcome"}  # a category is often an input
_NAME_OF_AN_ID = re.compile(
    r"(^|[\W_])(id|mrn|ssn|uuid)$|^id[\W_]|^(index|row|unnamed: 0)$|^(patient|subject|person|"
    r"participant|record|row|case|user|customer|sample|encounter|visit|admission|nhs)"
    r"[\W_]?(id|no\.?|nr|nbr|number|#)$"
)
_MOST_GRADES = 10
_MOST_GROUPS, _ROWS_A_GROUP = 50, 20  # an id that is shared so widely is a ward's, not a person's
_ROWS_TO_TELL_A_COUNTER = 50


def first_sheet(path: Path, given: TableSettings) -> Sheet:
    table = open_table(path)
    others = [*(given.ignore or ()), *(given.categorical or ()), *(given.numeric or ())]
    return read_sheet(table, has_header(table, given.label, others, _USUAL_LABELS))


def choose_columns(sheets: Sequence[Sheet], given: TableSettings) -> TableColumns:
    first = sheets[0]
    for sheet in (sheet for sheet in sheets if not sheet.cells or not len(sheet.cells[0])):
        raise UsageError(f"{sheet.path} has no rows.")
    label = first.named(given.label)[0] if given.label else _usual_label(first)
    roles = {label: "label"}
    for role in ("ignore", "categorical", "numeric"):
        for name in first.named(getattr(given, role)):
            if (other := roles.setdefault(name, role)) != role:
                raise UsageError(f"{quoted(name)} is both {option(other)} and {option(role)}.")
    for sheet in sheets[1:]:
        for name in sorted({*sheet.names} - {*first.names, ""}):
            raise UsageError(
                f"{sheet.path} has a column {quoted(name)}, and {first.path} has not. "
                "Give the files the same columns."
            )
    free = [name for name in first.names if name and roles.get(name) not in ("label", "ignore")]
    files = [columns_in(sheet, free) for sheet in sheets]
    chosen: dict[str | None, Kind] = {"categorical": "category", "numeric": "number"}
    kinds = {n: chosen.get(roles.get(n)) or _kind([file(n) for file in files]) for n in free}
    labels = [columns_in(sheet, [label])(label) for sheet in sheets]
    classes = _classes(labels, given)
    return TableColumns(
        label=label,
        classes=classes.names,
        codes=classes.codes,
        kinds={name: kind for name, kind in kinds.items() if kind},
        width=None if first.has_header else len(first.names),
    )


def _usual_label(sheet: Sheet) -> str:
    if len(found := [name for name in sheet.names if name in _USUAL_LABELS]) != 1:
        first = sheet.names if sheet.has_header else [cells[0].as_py() for cells in sheet.cells]
        raise UsageError(
            f"{sheet.path}: give --label, the column to predict, by name or by position from 1. "
            f"The first row is {quoted(' | '.join(first))}."
        )
    return found[0]


def _kind(parts: list[Column]) -> Kind | None:
    """None for an id. The `parts` are one column of several files."""
    if _NAME_OF_AN_ID.search(parts[0].name):
        counts = words_of(_joined(parts)).counts()
        is_group = len(counts) <= min(_MOST_GROUPS, counts.sum() / _ROWS_A_GROUP)
        return "category" if is_group else None
    if any(part.looks_like_dates() for part in parts):
        return "date"
    if (numbers := _numbers(parts)) is None:
        return "category"
    in_turn = np.arange(len(numbers)) + numbers.min()
    is_counter = len(numbers) >= _ROWS_TO_TELL_A_COUNTER and (np.sort(numbers) == in_turn).all()
    return None if is_counter else "number"


def _numbers(parts: list[Column]) -> np.ndarray | None:
    """None if they are words, or a few grades such as 1, 2 and 3+."""
    if not any(part.looks_like_amounts() for part in parts):
        return None
    try:
        return np.concatenate([part.numbers() for part in parts])
    except UsageError:
        if len(words_of(_joined(parts)).keys) > _MOST_GRADES:
            raise
        return None


def _classes(parts: list[Column], given: TableSettings) -> Classes:
    if given.label_type == "number":
        for name in given.model_dump(include={"labels", "positive"}, exclude_none=True):
            raise UsageError(f"{option(name)} has no effect with --label-type number.")
        return Classes([], [])
    if given.labels:
        return read_classes(given.labels)
    if not given.label_type and (numbers := _numbers(parts)) is not None:
        values = np.unique(numbers[~np.isnan(numbers)])
        if len(values) > _MOST_GRADES or (len(values) > 2 and (values % 1).any()):
            return Classes([], [])
    words = words_of(_joined(parts))
    names = [name for name, key in zip(words.names, words.keys, strict=True) if key]
    if not 2 <= len(names) <= max(len(words.codes) / 2, 20):
        raise UsageError(
            f"The label {quoted(parts[0].name)} has {len(names):,} different values in "
            f"{len(words.codes):,} rows. Check --label, or list the classes with --labels FILE."
        )
    return Classes(in_order(names), [])


def _joined(parts: list[Column]) -> pa.ChunkedArray:
    return pa.chunked_array([chunk for part in parts for chunk in part.cells.chunks], pa.string())
