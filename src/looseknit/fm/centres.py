"""Features whose values are far from 0, as years are, or tiny. Training sees them standardised.

Only a feature that most rows have is centred, so that sparse rows stay sparse. A row that lacks it
has the value 0, as it has for the saved model.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from looseknit.fm.kernels.compiling import Array
from looseknit.fm.rows import Rows, joined
from looseknit.fm.team import Team

LEAST_SHARE = 0.75
"""Of the training rows, that must have a feature for it to be centred."""
LARGE_VALUE = 10.0
"""A feature with values beyond this is centred, or else trained as if the largest were 1."""

_FAR = 2.0
"""A feature is centred if its mean is more than so many standard deviations from 0."""
_SMALL_DEVIATION = 0.2
"""So is one that varies less, whose weight would take too many steps to grow."""
_TOO_FAR_FOR_FACTORS = 300.0
"""In the data's own units, the pairs' terms would cancel beyond the digits of float32."""
_MOST_SPREADS = 10.0
"""No centred value of the first training is larger."""
_FEWEST_ROWS = 20
_ENTRIES_AT_ONCE = 1 << 18


class Centre(NamedTuple):
    mean: float
    spread: float
    """Training divides by it."""


class Moments(NamedTuple):
    """Of a feature's values in all rows."""

    rows: int
    mean: float
    deviation: float
    low: float
    high: float
    is_flag: bool
    """Whether the rows that have it all have the same value."""

    def reach(self, centre: float) -> float:
        return max(self.high - centre, centre - self.low)


class Centres:
    """Every worker has them all. The keys of rows given to it are ids."""

    def __init__(self, by_id: dict[int, Centre]) -> None:
        self.by_id, ids = by_id, sorted(by_id)
        self.ids = np.array(ids, np.uint64)
        self.means, self.spreads = np.array([by_id[id] for id in ids], np.float32).reshape(-1, 2).T

    def __bool__(self) -> bool:
        return bool(self.by_id)

    @property
    def too_far_for_factors(self) -> Array:
        return np.abs(self.means) > _TOO_FAR_FOR_FACTORS * self.spreads

    def means_of(self, ids: Array) -> Array:
        """0 for a feature that is not centred."""
        places = np.minimum(self.ids.searchsorted(ids), len(self.ids) - 1)
        return np.where(self.ids[places] == ids, self.means[places], 0)

    def applied(self, rows: Rows) -> Rows:
        """As training sees them, with an entry for every centred feature."""
        if not self or not rows.size:
            return rows
        return joined([self._subtracted(part) for part in slices_of(rows)])

    def _subtracted(self, rows: Rows) -> Rows:
        values, entries = rows.all_values().copy(), _first_entries(rows, self.ids)
        has = entries >= 0
        values[entries[has]] -= np.broadcast_to(self.means, has.shape)[has]
        row, feature = np.nonzero(~has)
        ends = rows.starts[row + 1]
        return rows._replace(
            starts=rows.starts + np.append(0, np.cumsum((~has).sum(axis=1))),
            keys=np.insert(rows.keys, ends, self.ids[feature]),
            values=np.insert(values, ends, -self.means[feature]),
        )


def choose_centres(moments: dict[int, Moments]) -> Centres:
    return Centres(
        {
            id: _centre(own.mean, max(own.deviation, own.reach(own.mean) / _MOST_SPREADS))
            for id, own in moments.items()
            if own.rows >= _FEWEST_ROWS and not own.is_flag and _is_far_from_standard(own)
        }
    )


def widen_centres(known: Centres, moments: dict[int, Moments]) -> Centres:
    """Values that have moved far, as a time does, would make each step of training overshoot."""
    by_id = dict(known.by_id)
    for id, old in known.by_id.items():
        # With room for rounding, so that the same rows never widen anything twice.
        if (reach := moments[id].reach(old.mean)) > 1.1 * _MOST_SPREADS * old.spread:
            by_id[id] = _centre(old.mean, reach)
    return Centres(by_id)


def moments_of(ids: Array, parts: Iterable[Rows], team: Team) -> dict[int, Moments]:
    """Every worker calls it at once, with the same ascending ids and `slices_of` its rows."""
    if not len(ids):
        return {}
    size, sums = 0, np.zeros((3, len(ids)))
    least = np.full((2, len(ids)), np.finfo(np.float64).max)  # of the values and their negatives
    for rows in parts:
        entries = _first_entries(rows, ids)
        has, x = entries >= 0, np.append(rows.all_values(), 0.0)[entries]
        size, sums = size + rows.size, sums + np.sum([has, x, x * x], axis=1)
        least = np.minimum(least, np.where(has, [x, -x], np.inf).min(axis=1))
    sizes, all_sums, all_least = zip(
        *team.gather([size, sums.tolist(), least.tolist()]), strict=True
    )
    shares, means, squares = np.sum(all_sums, axis=0) / max(size := sum(sizes), 1)
    lows, highs = np.min(all_least, axis=0) * [[1], [-1]]
    are_flags = lows >= highs
    lows, highs = np.where(shares < 1, [np.minimum(lows, 0), np.maximum(highs, 0)], [lows, highs])
    columns = ids, means, np.sqrt(np.maximum(squares - means**2, 0)), lows, highs, are_flags
    by_feature = zip(*(column.tolist() for column in columns), strict=True)
    return {id: Moments(size, *own) for id, *own in by_feature}


def slices_of(rows: Rows) -> Iterator[Rows]:
    """Views, of few enough entries to copy."""
    step = max(1, _ENTRIES_AT_ONCE * rows.size // max(len(rows.keys), 1))
    for first in range(0, rows.size, step):
        some, starts = slice(first, first + step), rows.starts[first : first + step + 1]
        entries = slice(starts[0], starts[-1])
        yield Rows(
            *(rows.labels[some], rows.weights[some], starts - starts[0]),
            *(rows.keys[entries], rows.values[entries]),
        )


def _is_far_from_standard(own: Moments) -> bool:
    is_offset = abs(own.mean) > _FAR * own.deviation
    return is_offset or own.deviation < _SMALL_DEVIATION or own.reach(0) > LARGE_VALUE


def _centre(mean: float, spread: float) -> Centre:
    spread = max(spread, 1e-5 * abs(mean), 1e-20)  # or float32's rounding would be magnified
    return Centre(float(np.float32(mean)), float(np.float32(spread)))


def _first_entries(rows: Rows, ids: Array) -> Array:
    """For each row and each of the ascending ids, where the row first has it, or -1."""
    places = np.minimum(ids.searchsorted(rows.keys), len(ids) - 1)
    found = np.flatnonzero(ids[places] == rows.keys)[::-1]
    row_of = np.repeat(np.arange(rows.size), np.diff(rows.starts))
    entries = np.full((rows.size, len(ids)), -1)
    entries[row_of[found], places[found]] = found
    return entries
