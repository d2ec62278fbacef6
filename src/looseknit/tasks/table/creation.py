"""Fitting the table task to a new run, in three steps that may be taken on different machines.

`find_columns` says what to summarise, each owner of rows calls `summarise_files`, and
`task_from_statistics` takes what their vectors come to.
"""

import logging
import re
from collections.abc import Sequence
from typing import get_args

from looseknit.errors import UsageError, quoted, unknown_name
from looseknit.files.columns import shown
from looseknit.files.header import is_number
from looseknit.files.sheet import Sheet
from looseknit.files.splits import find_parts
from looseknit.tasks.classes import in_brief
from looseknit.tasks.table.columns import choose_columns, first_sheet
from looseknit.tasks.table.rows import class_positions, read_as_given, read_rows, sheet_of
from looseknit.tasks.table.settings import (
    FEWEST_ROWS,
    Model,
    TableColumns,
    TableReading,
    TableSettings,
    TableSpec,
)
from looseknit.tasks.table.summary import Statistics, Summary, statistics_of, summarise
from looseknit.tasks.table.task import TableTask
from looseknit.tasks.table.values import key_of
from looseknit.tasks.task import Begun

log = logging.getLogger(__name__)

_NEGATIVE = re.compile(
    r"0|n|-|neg(ative)?|absent|none|normal|healthy|benign|control|no[nt]?[-_ ].*"
)
_POSITIVE = re.compile(r"1|y|\+|pos(itive)?|present")
_RARE = 0.1


def create_table_task(
    settings: TableSettings, data: Sequence[str], begun: Begun = None
) -> TableTask:
    if begun:
        return TableTask(TableSpec.model_validate(begun))
    columns = choose_columns(sheets := _sheets(data, settings), settings)
    summary = summarise(read_rows(sheets, columns, labelled=True), columns)
    task = task_from_statistics(settings, columns, statistics_of(summary, columns))
    announce(task.spec, sheets[0].names)
    return task


def find_columns(settings: TableSettings, data: Sequence[str]) -> TableColumns:
    """From a sample of the table, which needs only enough rows to show each column's kind."""
    return choose_columns(_sheets(data, settings), settings)


def summarise_files(
    columns: TableColumns, data: Sequence[str], given: TableReading | None = None
) -> Summary:
    """Of the files to train on. One that lacks a column, or has another class, is refused."""
    sheets = [sheet_of(path, columns, labelled=True) for path in find_parts(data).require_train()]
    return summarise(
        read_as_given(sheets, columns, given or TableReading(), labelled=True), columns
    )


def summarise_sample(columns: TableColumns, data: Sequence[str], copies: int) -> Summary:
    """Of the files that `find_columns` reads, as if each row were there so many times."""
    sheets = [sheet_of(path, columns, labelled=True) for path in find_parts(data).sample]
    return summarise(read_rows(sheets * copies, columns, labelled=True), columns)


def task_from_statistics(
    settings: TableSettings, columns: TableColumns, statistics: Statistics
) -> TableTask:
    if (model := settings.model or "mlp") not in get_args(Model):
        raise unknown_name("model", model, get_args(Model))
    rows, counts, scalings, buckets = statistics
    used = {*scalings, *buckets}
    kinds = {name: kind for name, kind in columns.kinds.items() if name in used}
    if not kinds:
        raise UsageError(
            f"These {rows:,} rows have no column to learn from: each is an id, never varies, or "
            f"has no {FEWEST_ROWS} numbers or equal words. Check the separator, add rows, or give "
            "--numeric for a column that is no id."
        )
    if not columns.classes and columns.label not in scalings:
        raise UsageError(f"The label {quoted(columns.label)} hardly varies. Check --label.")
    if settings.threshold and len(columns.classes) != 2:
        raise UsageError("--threshold has no effect unless the label has two classes.")
    spec = dict(
        model=model,
        columns=columns.model_copy(update={"kinds": kinds}),
        rows=rows,
        scalings=scalings,
        buckets=buckets,
        shares=[float(f"{(count + 1) / (rows + len(counts)):.4g}") for count in counts],
        positive=_positive(settings.positive, columns, counts),
        threshold=settings.threshold or 0.5,
    )
    return TableTask(TableSpec.model_validate(spec))


def _sheets(data: Sequence[str], settings: TableSettings) -> list[Sheet]:
    return [first_sheet(path, settings) for path in find_parts(data).sample]


def _positive(given: str | None, columns: TableColumns, counts: list[int]) -> str | None:
    classes = columns.classes
    if given is not None:
        if not classes:
            raise UsageError("--positive has no effect on a number. Give --label-type classes.")
        if (position := class_positions(columns).get(key_of(given))) is None:
            raise UsageError(f"--positive: {unknown_name('class', given, classes)}")
        return classes[position]
    if len(classes) != 2:
        return None
    if all(map(is_number, classes)):
        return max(classes, key=lambda name: float(name.replace(",", ".")))

    def likelihood(position: int) -> tuple[int, int, int]:
        key = key_of(classes[position])
        by_name = bool(_POSITIVE.fullmatch(key)) - bool(_NEGATIVE.fullmatch(key))
        return by_name, -counts[position], position

    return classes[max((0, 1), key=likelihood)]


def announce(spec: TableSpec, names: Sequence[str]) -> None:
    columns, label = spec.columns, shown(spec.columns.label)
    if classes := columns.classes:
        log.info("Label: %s, with %d classes: %s.", label, len(classes), in_brief(classes))
    else:
        log.info("Label: %s, a number. See --label-type.", label)
    if spec.positive:
        share = spec.shares[classes.index(spec.positive)]
        is_rare = share < _RARE and spec.threshold == 0.5 and len(classes) == 2
        hint = f" To find more of them, try --threshold {share:.2g}." * is_rare
        log.info(
            "Positive: %s, with an estimated share of %.3g%%.%s",
            shown(spec.positive),
            100 * share,
            hint,
        )
    titles = {"number": "Numbers", "date": "Dates", "category": "Categories", None: "Not used"}
    for kind, title in titles.items():
        members = [n for n in names if columns.kinds.get(n) == kind and n != columns.label]
        if members:
            more = f" and {len(members) - 50:,} more" * (len(members) > 50)
            listed = ", ".join(shown(name) or "(no name)" for name in members[:50])
            log.info("%s: %s%s.", title, listed, more)
