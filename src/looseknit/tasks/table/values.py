"""A column's cells as numbers, dates or categories, in the ways that people write them."""

import datetime
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from looseknit.errors import UsageError, quoted
from looseknit.files.header import MISSING, NO, YES
from looseknit.files.spelling import folded
from looseknit.tasks.classes import label_of

Floats = NDArray[np.float64]

# "None" and "-" may be a treatment or a test's result, but they are no amounts.
_NO_WORD = {*MISSING, "<na>", "n.a"} - {"none"}
_NO_AMOUNT = pa.array([*MISSING, "<na>", "n.a.", "nat", "-", "--", "\u2013", "\u2014", "."])
_SAME_WORDS = dict.fromkeys(YES, "1") | dict.fromkeys(NO, "0") | dict.fromkeys(_NO_WORD, "")

_PLAIN = r"^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$"
_GROUPED = r"^[-+]?[1-9]\d{0,2}(%s\d{3})+$"
_AMOUNT = r"^[<>≤≥=~(]* ?[-+\x{2212}]?[$€£]? ?-?[.,]?\d[\d.,'\x{2019}\pZ]*(e[-+]?\d+)?[^\d]{0,8}$"
_LARGEST = 1e20

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = f"(?:{'|'.join(_MONTHS)})[a-z]*"
_TIME = r",?[t\s]+\d\d?:\d\d.*$"
_DATE = (
    rf"^(\d{{1,4}}[-/.] ?\d\d?[-/.] ?\d{{1,4}}|\d\d?\.?[-/ ]{_MONTH}\.?[-/ ]\d{{2,4}}"
    rf"|{_MONTH}\.? \d\d?,? \d{{4}})({_TIME}|$)"
)
_EPOCH = datetime.date(1970, 1, 1)


class Words(NamedTuple):
    names: list[str]
    """Each as it is first spelt."""
    keys: list[str]
    """The same for all spellings of one. A gap's is empty."""
    codes: NDArray[np.int32]
    """Each row's, as a position in those."""

    def counts(self) -> NDArray[np.int64]:
        return np.bincount(self.codes, minlength=len(self.keys))


def key_of(cell: str) -> str:
    key = label_of(folded(" ".join(cell.split())).removeprefix("+") or cell.strip())
    return _SAME_WORDS.get(key, key)


def words_of(cells: Any) -> Words:
    spellings = pc.unique(cells)
    keys = list(map(key_of, names := spellings.to_pylist()))
    first = dict(zip(reversed(keys), reversed(names), strict=True))
    numbers = {key: number for number, key in enumerate(first)}
    codes = np.array([numbers[key] for key in keys], np.int32)[_places(cells, spellings)]
    return Words([label_of(name) for name in first.values()], list(first), codes)


@dataclass
class Column:
    """Of one file, whose cells tell together how its numbers and dates are written."""

    name: str
    cells: Any
    place: Callable[[int], str]
    """With the file."""
    has_decimal_commas: Callable[[], bool]
    """Whether the file has semicolons between its cells, and numbers such as 0,5."""

    def __post_init__(self) -> None:
        self._distinct = pc.unique(self.cells)
        self._plain = pc.utf8_lower(pc.utf8_trim_whitespace(self._distinct))
        self._is_filled = ~np.asarray(pc.is_in(self._plain, _NO_AMOUNT))

    def looks_like_dates(self) -> bool:
        return self._share(_DATE) > 0.5

    def looks_like_amounts(self) -> bool:
        """Such as <0.1 or 5 mg too, which would lose their order as categories."""
        return self._share(_AMOUNT) > 0.5 and not self._share(r"^0\d{3,}$")

    def numbers(self) -> Floats:
        """With NaN for a gap."""
        is_plain = self._matches(_PLAIN)
        values = np.full(len(is_plain), np.nan)
        values[is_plain] = np.asarray(self._plain.filter(is_plain).cast(pa.float64()))
        others = np.flatnonzero(self._is_filled & ~is_plain)
        cells = list(map(_bare, self._plain.take(others).to_pylist()))
        readings = [(_read(cell, ".", ","), _read(cell, ",", ".")) for cell in cells]
        unclear = self._matches(_GROUPED % r"\.") & is_plain
        points = (self._matches(r"\.") & is_plain & ~unclear).any()
        points |= any(a is not None and b is None for a, b in readings)
        commas = any(a is None and b is not None for a, b in readings)
        if unclear.any() and not points and (commas or self.has_decimal_commas()):
            raise self._fault(int(unclear.argmax()), "may have a decimal point or thousands")
        for at, (by_point, by_comma) in zip(others.tolist(), readings, strict=True):
            if None not in (by_point, by_comma) and by_point != by_comma:
                if points == commas and (points or not self.has_decimal_commas()):
                    raise self._fault(at, "may have a decimal mark or thousands")
                by_point = by_point if points else None
            if (value := by_comma if by_point is None else by_point) is None:
                raise self._fault(at, "is not a number")
            values[at] = value
        for at in np.flatnonzero(np.abs(values) > _LARGEST).tolist():
            raise self._fault(at, "is too large")
        return values[_places(self.cells, self._distinct)]

    def days(self) -> Floats:
        """From 1970, without the time of day, and with NaN for a gap."""
        dates = pc.replace_substring_regex(self._plain, _TIME, "")
        distinct = pc.unique(dates.filter(self._is_filled))
        readings = np.array([_days(date) for date in distinct.to_pylist()] + [(np.nan, np.nan)])
        readings = readings[np.asarray(pc.index_in(dates, distinct).fill_null(-1))]
        unread = np.isnan(readings) & self._is_filled[:, None]
        for at in np.flatnonzero(unread.all(axis=1)).tolist():
            raise self._fault(at, "is not a date with its whole year", "2024-01-31")
        fitting = readings[:, ~unread.any(axis=0)]
        if not fitting.shape[1] or not np.array_equal(fitting[:, 0], fitting[:, -1], True):
            at = int((self._is_filled & (readings[:, 0] != readings[:, 1])).argmax())
            raise self._fault(at, "may have its day or its month first", "2024-01-31")
        return fitting[_places(self.cells, self._distinct), 0]

    def _matches(self, pattern: str) -> NDArray[np.bool_]:
        return np.asarray(pc.match_substring_regex(self._plain, pattern))

    def _share(self, pattern: str) -> float:
        return float(self._matches(pattern).sum() / max(self._is_filled.sum(), 1))

    def _fault(self, at: int, problem: str, form: str = "1234.5") -> UsageError:
        cell = self._distinct[at].as_py()
        return UsageError(
            f"{self.place(pc.index(self.cells, cell).as_py())}: {quoted(cell)} in column "
            f"{quoted(self.name)} {problem}. Write it as {form} is written, or leave the cell "
            "empty. If the column holds codes, train with --categorical, or for a label with "
            "--label-type classes."
        )


def _places(cells: Any, distinct: Any) -> NDArray[np.int32]:
    return np.asarray(pc.index_in(cells, distinct))


def _bare(cell: str) -> str:
    """Without a currency, or spaces between thousands. An accountant's (5) is -5."""
    cell = unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
    cell = re.sub(r" ?[$€£] ?|(?<=\d)[ '\u2019](?=\d{3}(\D|$))", "", cell)
    return re.sub(r"^\((.*)\)$", r"-\1", _SAME_WORDS.get(cell, cell))


def _read(cell: str, decimal: str, thousands: str) -> float | None:
    whole, mark, fraction = cell.partition(decimal)
    if re.match(_GROUPED % re.escape(thousands), whole):
        whole = whole.replace(thousands, "")
    plain = whole + "." * len(mark) + fraction
    return float(plain) if thousands not in whole + fraction and re.match(_PLAIN, plain) else None


def _days(date: str) -> tuple[float, float]:
    """If the day comes before the month, and if after. NaN where that gives no date."""
    if not re.match(_DATE, date):
        return np.nan, np.nan
    first, second, last = re.findall(r"\d+|[a-z]+", date)
    if len(first) == 4 and first.isdecimal():
        return (day := _day(first, second, last)), day
    if first.isalpha():
        first, second = second, first
    if second.isalpha():
        return (day := _day(last, str(_MONTHS.index(second[:3]) + 1), first)), day
    day = _day(last, second, first)
    return day, day if "." in date else _day(last, first, second)  # nobody writes 1.31.2024


def _day(year: str, month: str, day: str) -> float:
    try:
        date = datetime.date(int(year), int(month), int(day))
    except ValueError:
        return np.nan
    return (date - _EPOCH).days if len(year) == 4 else np.nan
