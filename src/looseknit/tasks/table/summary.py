"""What scaling and categories are chosen from: a vector of whole numbers that sites can add up.

Its length depends on the columns alone. It holds no name, no least or greatest value, and nothing
of a category or a column of numbers that fewer than `FEWEST_ROWS` of the summarised rows have.
"""

import hashlib
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from looseknit.tasks.table.rows import TypedRows
from looseknit.tasks.table.settings import FEWEST_ROWS, Scaling, TableColumns
from looseknit.tasks.table.values import Floats, Words

Summary = NDArray[np.int64]
"""No number in a site's is larger than 65,535 or its count of rows, whichever is more."""

HASHES, BUCKETS = 2, 2048
"""A category has a bucket under each hash, so that two hardly ever share them all."""
_MOST_CATEGORIES = 500
# A sum is written in base 2**16, so that any unit fits the fixed range of a secure sum.
_DIGITS, _DIGIT_BITS, _UNIT = 18, 16, 1 << 112
_MOMENTS = 1 + 2 * _DIGITS
_FENCE = 3


class Statistics(NamedTuple):
    rows: int
    classes: list[int]
    """The rows of each."""
    scalings: dict[str, Scaling]
    buckets: dict[str, list[int]]


class ColumnMoments(NamedTuple):
    values: int
    """How many there are."""
    mean: Fraction
    squares: Fraction
    """Their mean."""

    @property
    def variance(self) -> float:
        exact = self.squares - self.mean**2
        return float(exact) if exact > Fraction(1 + 2 * abs(self.mean), _UNIT) else 0.0

    @property
    def is_flag(self) -> bool:
        return self.mean == self.squares


class SummaryParts(NamedTuple):
    """Of a summary, by column."""

    rows: int
    classes: Summary
    moments: dict[str, ColumnMoments]
    counts: dict[str, Summary]


def buckets_of(key: str) -> list[int]:
    digest = hashlib.blake2s(key.encode(), digest_size=2 * HASHES).digest()
    hashes = np.frombuffer(digest, "<u2").tolist()
    return [which * BUCKETS + value % BUCKETS for which, value in enumerate(hashes)]


def summary_size(columns: TableColumns) -> int:
    buckets = len(columns.of_kind("category")) * HASHES * BUCKETS
    return 1 + len(columns.classes) + len(_of_numbers(columns)) * _MOMENTS + buckets


def summarise(rows: TypedRows, columns: TableColumns) -> Summary:
    numbers = rows.numbers | {columns.label: rows.labels}
    labels = rows.labels if columns.classes else np.zeros(0, np.int64)
    classes = np.bincount(labels, minlength=len(columns.classes))
    moments = [_moments(numbers[name]) for name in _of_numbers(columns)]
    counts = [_bucket_counts(rows.categories[name]) for name in columns.of_kind("category")]
    return np.concatenate([[len(rows.labels)], classes, *moments, *counts]).astype(np.int64)


def parts_of(summary: Summary, columns: TableColumns) -> SummaryParts:
    numbers, categories = _of_numbers(columns), columns.of_kind("category")
    ends = np.cumsum([1, len(columns.classes), len(numbers) * _MOMENTS])
    (rows,), classes, moments, counts = np.split(summary, ends)
    each = zip(numbers, map(_decoded, moments.reshape(-1, _MOMENTS).tolist()), strict=True)
    hashed = zip(categories, counts.reshape(-1, HASHES * BUCKETS), strict=True)
    return SummaryParts(int(rows), classes, dict(each), dict(hashed))


def statistics_of(summary: Summary, columns: TableColumns) -> Statistics:
    """Of one summary, or of a sum. A column that has nothing to learn from is left out."""
    rows, classes, moments, counts = parts_of(summary, columns)
    scalings = {name: _scaling(own, rows) for name, own in moments.items() if own.values}
    return Statistics(
        rows,
        classes.tolist(),
        {name: one for name, one in scalings.items() if one.scale or one.has_gaps},
        {name: np.flatnonzero(own).tolist() for name, own in counts.items() if varies(own, rows)},
    )


def rounded_scaling(mean: float, scale: float, is_flag: bool, has_gaps: bool) -> Scaling:
    """Workers on other processors must arrive at the very same figures."""
    if scale and is_flag:  # a rare one would be made to look huge
        scale = 1.0
    return Scaling(mean=float(f"{mean:.12g}"), scale=float(f"{scale:.6g}"), has_gaps=has_gaps)


def varies(counts: Summary, rows: int) -> bool:
    return bool(((counts > 0) & (counts < rows)).any())


def _of_numbers(columns: TableColumns) -> list[str]:
    return columns.of_kind("number", "date") + [columns.label] * (not columns.classes)


def _moments(values: Floats) -> list[int]:
    """The count, the sum and the sum of squares."""
    values = np.sort(values[~np.isnan(values)])
    if (count := len(values)) < FEWEST_ROWS:
        return [0] * _MOMENTS
    # One wild value, such as 99999 for "unknown", would set the scale, and show in the sum.
    outer = max(count // 100, 1)
    low, high = values[outer], values[-1 - outer]
    if (reach := _FENCE * (high - low)) or count == 1 + (values == low).sum():
        values = values.clip(low - reach, high + reach)
    offsets = values - (middle := values[count // 2])  # or the squares would lose a small spread
    base, first, second = map(Fraction, (middle, offsets.sum(), np.square(offsets).sum()))
    total, squares = count * base + first, count * base**2 + 2 * base * first + second
    return [count, *_digits(total), *_digits(squares)]


def _digits(number: Fraction) -> list[int]:
    """The lowest first. The last has the sign."""
    shifted = [round(number * _UNIT) >> (_DIGIT_BITS * place) for place in range(_DIGITS)]
    return [digit % (1 << _DIGIT_BITS) for digit in shifted[:-1]] + shifted[-1:]


def _decoded(moments: list[int]) -> ColumnMoments:
    count, digits = moments[0], (moments[1 : 1 + _DIGITS], moments[1 + _DIGITS :])
    sums = (sum(digit << (_DIGIT_BITS * n) for n, digit in enumerate(own)) for own in digits)
    return ColumnMoments(count, *(Fraction(total, _UNIT * max(count, 1)) for total in sums))


def _scaling(own: ColumnMoments, rows: int) -> Scaling:
    has_gaps = rows - own.values >= FEWEST_ROWS
    return rounded_scaling(float(own.mean), math.sqrt(own.variance), own.is_flag, has_gaps)


def _bucket_counts(words: Words) -> Summary:
    counts, each = np.zeros(HASHES * BUCKETS, np.int64), words.counts()
    common = sorted(np.flatnonzero(each >= FEWEST_ROWS), key=lambda n: (-each[n], words.keys[n]))
    for number in common[:_MOST_CATEGORIES]:
        counts[buckets_of(words.keys[number])] += each[number]
    return counts
