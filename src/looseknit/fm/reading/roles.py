"""What one column gives the model, judged by a sample of its cells."""

import logging
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc

from looseknit.errors import UsageError, quoted
from looseknit.files.cells import Table
from looseknit.files.spelling import folded
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.reading import list_columns, time_columns
from looseknit.fm.reading.cell_kernels import PADDED, as_kinds, as_numbers, as_seconds
from looseknit.fm.reading.features import is_missing
from looseknit.fm.reading.schema import TimeColumn
from looseknit.fm.reading.times import A_TIME, CYCLES, DAY

log = logging.getLogger(__name__)

_FEW_VALUES = 32
_MOST_TYPED_VALUES = 1000
_THINGS = "user|item|movie|product|customer"
NAME_OF_A_THING = re.compile(rf"({_THINGS})[\W_]?id$|^({_THINGS})$", re.IGNORECASE)
"""Such ids come again tomorrow, even if each comes once today."""
NAME_OF_AN_ID = re.compile(rf"(?i:(^|[\W_]|{_THINGS})id$)|[a-z]I[dD]$")
_NAME_OF_A_COUNTER = re.compile(r"^(unnamed: \d+|index|idx|row([\W_]?(no|num|number))?)$", re.I)
_WRITTEN_FOR_PEOPLE = r"^\s*[-+(\x{2212}]?[$€£]?\s?\d[\d.,'\x{a0}\x{202f} ]*\s?[%€)]?\s*$"

A_BARE_TIME = "a time that shows no effect on later rows"


@dataclass
class Role:
    categorical: bool = False
    edges: list[float] | None = None
    separator: str | None = None
    time: TimeColumn | None = None
    has_text: bool = False
    left_out: str = ""
    """Why it gives nothing."""


class ColumnSample:
    def __init__(
        self, table: Table, name: str, column: Any, labels: Array, positions: Array
    ) -> None:
        """`name` is as the header spells it."""
        filled = ~is_missing(column)
        self._where, self._name = f"{table.path}: column {quoted(name)}", name
        self._cells, self._labels = column.filter(filled), labels[filled]
        self._numbers = as_numbers(self._cells, table.decimal_comma)
        self._found = self._numbers[~np.isnan(self._numbers)]
        self._positions = positions[filled][~np.isnan(self._numbers)]

    def as_told(self, roles: Collection[str], separator: str | None) -> Role:
        if "multi_valued" in roles:
            return self._list(separator or list_columns.likeliest_separator(self._cells))
        if list_columns.holds_lists(self._cells):
            raise UsageError(f"{self._where} holds lists. Give it as --multi-valued.")
        if "time" in roles:
            digits = time_columns.digits_of(self._cells) if len(self._found) else "epoch"
            if not digits:
                raise UsageError(f"{self._where} has {self._found[0]:g}, which is not {A_TIME}.")
            has_hours = (as_seconds(self._cells, digits) % DAY > 0).any()
            cycles = [cycle for cycle in CYCLES if has_hours or cycle != "hour"]
            return Role(time=TimeColumn(digits=digits, cycles=cycles))
        if "categorical" not in roles and time_columns.is_written_as_dates(self._cells):
            seconds = as_seconds(self._cells, "epoch")
            if edges := _edges(seconds[~np.isnan(seconds)]):
                return Role(time=TimeColumn(edges=edges))
        return self._plain("categorical" in roles, "numeric" in roles)

    def guessed(self, begins_a_stream: bool) -> Role:
        """Whole numbers may be codes or amounts. Codes that do not repeat in the first rows of a
        stream will in later ones."""
        cells, found, is_id = self._cells, self._found, NAME_OF_AN_ID.search(self._name)
        if list_columns.holds_lists(cells) or len(found) < len(cells):
            if time_columns.is_written_as_dates(cells):
                return self._time()
            if separator := list_columns.find_separator(cells):
                return self._list(separator)
            self._refuse_formatted()
        if len(found) <= 0.9 * len(cells):
            return self._plain(True, False)
        if not is_id and time_columns.counts_time(self._name, cells, found):
            return self._time()
        if (found != np.round(found)).any():
            return self._plain(False, True)
        distinct = len(np.unique(found))
        if distinct <= _FEW_VALUES or is_id or np.abs(found).max() > 2**53:
            return self._plain(True, False)
        if distinct == len(found) and self._counts_rows():
            return Role(left_out="the rows' numbers")
        return self._plain(begins_a_stream or distinct < len(cells), True)

    def _plain(self, as_category: bool, as_number: bool) -> Role:
        if not as_category:
            return Role(edges=_edges(self._found))
        _warn_of_two_spellings(self._name, self._cells)
        has_text = len(self._found) < len(self._cells) or bool(
            (as_kinds(self._cells) == PADDED).any()
        )
        return Role(True, _edges(self._found) if as_number else None, has_text=has_text)

    def _list(self, separator: str) -> Role:
        values = list_columns.split(self._cells, separator)[0]
        _warn_of_two_spellings(self._name, values)
        return Role(separator=separator)

    def _time(self) -> Role:
        digits = (time_columns.digits_of(self._cells) if len(self._found) else None) or "epoch"
        seconds = as_seconds(self._cells, digits)
        if np.isnan(seconds).any():
            return Role(left_out="a time that is not written in ISO 8601")
        labelled = ~np.isnan(self._labels)
        seconds, labels = seconds[labelled], self._labels[labelled]
        if not len(labels):
            return Role(left_out=A_BARE_TIME)
        cycles = [cycle for cycle in CYCLES if time_columns.recurs(cycle, seconds, labels)]
        days = _edges(seconds // DAY) if time_columns.drifts(seconds, labels) else []
        time = TimeColumn(digits=digits, cycles=cycles, edges=[np.ceil(day) * DAY for day in days])
        return Role(time=time) if cycles or days else Role(left_out=A_BARE_TIME)

    def _counts_rows(self) -> bool:
        steps = np.diff(self._found)
        by_one = steps == np.diff(self._positions)
        rises = len(steps) >= 100 and np.mean(steps > 0) > 0.95 and np.mean(by_one) > 0.5
        return bool(rises or _NAME_OF_A_COUNTER.match(self._name))

    def _refuse_formatted(self) -> None:
        """1,234 or 5% would pass for text, and lose its order."""
        unread = self._cells.filter(np.isnan(self._numbers))
        amounts = pc.match_substring_regex(unread, _WRITTEN_FOR_PEOPLE)
        addresses = pc.match_substring_regex(unread, r"^[\d\s]+\.\d+\.[\d.]+\s*$")
        if len(unread) and pc.all(amounts).as_py() and not pc.any(addresses).as_py():
            raise UsageError(
                f"{self._where} has {quoted(unread[0].as_py())}. Write plain numbers with a "
                "decimal point, or if it is text, give it as --categorical or --multi-valued."
            )


def _warn_of_two_spellings(name: str, column: Any) -> None:
    """Cells are hashed as they are, since ids may differ in no other way."""
    values, seen = pc.unique(pc.utf8_trim_whitespace(column)), dict[str, str]()
    for value in values.to_pylist() if len(values) <= _MOST_TYPED_VALUES else ():
        other = seen.setdefault(key := folded(value), value)
        if other != value and key not in ("true", "false"):
            both = f"{quoted(other)} and {quoted(value)}"
            log.warning("Column %s has %s, which count as two categories.", quoted(name), both)
            return


def _edges(numbers: Array) -> list[float]:
    """Quantiles, moved to halfway between two values, where rounding cannot change a bin."""
    values = np.unique(numbers)
    bins = max(4, round(len(numbers) ** (1 / 3)))
    if len(values) > bins:
        quantiles = np.quantile(numbers, np.arange(1, bins) / bins, method="lower")
        below = np.unique(np.minimum(np.searchsorted(values, quantiles), len(values) - 2))
    else:
        below = np.arange(len(values) - 1)
    return [float(edge) for edge in (values[below] + values[below + 1]) / 2]
