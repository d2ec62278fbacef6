"""Telling a column of times, and which of its features hold from one day to another."""

import re
from typing import Any

import numpy as np
import pyarrow.compute as pc

from looseknit.fm.kernels.compiling import Array
from looseknit.fm.reading.cell_kernels import as_seconds
from looseknit.fm.reading.schema import Cycle, Digits
from looseknit.fm.reading.times import CYCLES, DAY, steps_of

_YEAR = 365.25 * DAY
_PERIODS = 32
_LIKELY: dict[Digits, tuple[int, float]] = {
    "yyyymmdd": (1900, 0.999),
    "yymmddhh": (2000, 0.999),
    "spreadsheet": (1995, 0.999),
    "epoch": (1980, 0.9),
}
"""The earliest year, and the share of cells that must be from then to 2040."""
_CYCLE_EVIDENCE, _DRIFT_EVIDENCE = 4, 3
"""In standard deviations. Chance reaches each about once in 500 tables."""
_NAME_OF_A_TIME = re.compile(
    r"time|stamp|epoch|date|created|updated|(^|[\W_])(t|ts|dt|ds|day|hour|when|at|on)($|[\W_])"
)
_NAME_OF_NO_TIME = re.compile(r"candidate|lifetime|duration|elapsed|latency|spent", re.IGNORECASE)
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAYS = [
    r"[12]\d{3}[-/.](0?[1-9]|1[0-2])[-/.][0-3]?\d",
    r"[0-3]?\d[-/.][0-3]?\d[-/.](19|20)\d\d",
    r"[0-3]?\d/[0-3]?\d/\d\d",
    r"(19|20)\d\d-(0[1-9]|1[0-2])",
    r"(19|20)\d{6}t\d{4,6}z?",
    rf"[0-3]?\d\.?[-/ ]{_MONTH}\.?[-/ ]\d{{2,4}}",
    rf"{_MONTH}\.? +[0-3]?\d(,? \d{{4}})?",
]
_DATE = rf"(?i)^\s*\[?([a-z]{{3,9}},? )?({'|'.join(_DAYS)})(,?[-t:_\s]\d\d?(:\d\d.*)?)?\s*$"
_CLOCK = r"^\s*\d\d?:\d\d:\d\d(\.\d+)?( ?[ap]m)?\s*$"


def is_written_as_dates(cells: Any) -> bool:
    """In ISO 8601, or in a form that is recognised but not read."""
    first = cells[:1000]
    pattern = f"{_DATE}|{_CLOCK}" if len(pc.unique(first)) > 100 else _DATE
    return bool((pc.sum(pc.match_substring_regex(first, pattern)).as_py() or 0) > 0.9 * len(first))


def digits_of(cells: Any) -> Digits | None:
    """What the numbers would mean, if they were times of these decades."""
    for digits, (earliest, share) in _LIKELY.items():
        years = 1970 + as_seconds(cells, digits) / _YEAR
        if len(years) and np.mean((earliest < years) & (years < 2040)) > share:
            return digits
    return None


def counts_time(name: str, cells: Any, numbers: Array) -> bool:
    """With no help from the name, they must be dates, or epoch times that look like no ids."""
    if np.median(numbers) < 3e4 or _NAME_OF_NO_TIME.search(name):
        return False
    digits, distinct = digits_of(cells), len(np.unique(numbers))
    if _NAME_OF_A_TIME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()):
        return digits is not None
    if digits != "epoch" or len(numbers) < 100:
        return digits == "yyyymmdd" and distinct > 2
    seconds = as_seconds(cells, "epoch")
    span = np.nanmax(seconds) - np.nanmin(seconds)
    if name.isdecimal() and distinct > 0.3 * len(numbers) and 20 * distinct < span < 25 * _YEAR:
        return True
    return bool(distinct > 0.9 * len(numbers) and span < 25 * _YEAR)


def recurs(cycle: Cycle, seconds: Array, labels: Array) -> bool:
    """Whether an hour or a weekday moves the label in the same way each time that it comes.

    One passing counts as one observation, since its rows share users and events.
    """
    if cycle == "hour":
        _, day = np.unique(seconds // DAY, return_inverse=True)
        labels = labels - (np.bincount(day, labels) / np.bincount(day))[day]
    steps, sums = _residuals(steps_of(seconds, cycle), labels)
    levels = steps.astype(np.int64) % CYCLES[cycle][1]
    first, second, fourth = (np.bincount(levels, sums**power) for power in (1, 2, 4))
    return (
        _evidence((first**2 - second).sum() / 2, (second**2 - fourth).sum() / 2) > _CYCLE_EVIDENCE
    )


def drifts(seconds: Array, labels: Array) -> bool:
    """Whether the label's level in a period of whole days foretells that in the next."""
    days = seconds // DAY
    periods = np.searchsorted(np.quantile(days, np.arange(1, _PERIODS) / _PERIODS), days)
    sums = _residuals(periods, labels)[1]
    products = sums[1:] * sums[:-1]
    return _evidence(products.sum(), (products**2).sum()) > _DRIFT_EVIDENCE


def _residuals(groups: Array, labels: Array) -> tuple[Array, Array]:
    """The groups in order, and how far each one's labels are above the mean, in sum."""
    distinct, members = np.unique(groups, return_inverse=True)
    scaled = (labels - labels.mean()) / (labels.std() or 1)
    return distinct, np.bincount(members, scaled).round(6)


def _evidence(products: float, squares: float) -> float:
    """Of products of residuals, which by chance are as often negative as positive."""
    return float(products / np.sqrt(squares)) if squares > 1e-6 else 0.0
