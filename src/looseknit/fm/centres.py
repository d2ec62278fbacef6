"""Features whose values lie far from 0, as years do. Training sees them less their mean.

Only a feature that every row has is centred, so that sparse rows stay sparse.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from looseknit.fm.kernels.compiling import Array
from looseknit.fm.rows import Rows
from looseknit.fm.team import Team

_FAR = 2.0
"""A feature is centred if its mean is more than so many standard deviations from 0."""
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

    def completed(self, rows: Rows) -> Rows:
        """With an entry of 0 wherever a row lacks a centred feature, for `subtract` to change."""
        if not self or not rows.size:
            return rows
        lacks = np.concatenate([_first_entries(part, self.ids) < 0 for part in slices_of(rows)])
        if len(rows.values) and not lacks.any():
            return rows
        row, feature = np.nonzero(lacks)
        ends = rows.starts[row + 1]
        values = rows.values if len(rows.values) else np.ones(len(rows.keys), np.float32)
        return rows._replace(
            starts=rows.starts + np.append(0, np.cumsum(lacks.sum(axis=1))),
            keys=np.insert(rows.keys, ends, self.ids[feature]),
            values=np.insert(values, ends, 0),
        )

    def subtract(self, rows: Rows) -> None:
        """From the values of completed rows, in place."""
        for part in slices_of(rows):
            part.values[_first_entries(part, self.ids)] -= self.means

    def applied(self, rows: Rows) -> Rows:
        """As training sees them."""
        if self:
            rows = self.completed(rows)
            self.subtract(rows := rows._replace(values=rows.values.copy()))
        return rows


def choose_centres(parts: Iterable[Rows], team: Team) -> Centres:
    """Every worker calls it at once, with `slices_of` its rows. Their keys are ids."""
    return Centres(
        {
            id: _centre(seen.mean, max(seen.deviation, seen.reach(seen.mean) / _MOST_SPREADS))
            for id, seen in _in_every_row(parts, team).items()
            if seen.rows >= _FEWEST_ROWS
            and seen.low < seen.high
            and abs(seen.mean) > _FAR * seen.deviation
        }
    )


def widen_centres(known: Centres, parts: Iterable[Rows], team: Team) -> Centres:
    """Values that have moved far, as a time does, would make each step of training overshoot."""
    by_id = dict(known.by_id)
    for id, seen in _in_every_row(parts, team).items():
        # With room for rounding, so that the same rows never widen anything twice.
        if (old := by_id.get(id)) and seen.reach(old.mean) > 1.1 * _MOST_SPREADS * old.spread:
            by_id[id] = _centre(old.mean, seen.reach(old.mean))
    return Centres(by_id)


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


class _Seen(NamedTuple):
    rows: int
    mean: float
    deviation: float
    low: float
    high: float

    def reach(self, centre: float) -> float:
        return max(self.high - centre, centre - self.low)


def _centre(mean: float, spread: float) -> Centre:
    spread = max(spread, 1e-5 * abs(mean), 1e-20)  # or float32's rounding would be magnified
    return Centre(float(np.float32(mean)), float(np.float32(spread)))


def _in_every_row(parts: Iterable[Rows], team: Team) -> dict[int, _Seen]:
    surveys = [survey for survey in team.gather(_survey(parts)) if survey[0]]
    size, seen = sum(survey[0] for survey in surveys), {}
    tables = [dict(zip(ids, sums, strict=True)) for _, ids, sums in surveys]
    for id in sorted(set.intersection(*map(set, tables)) if tables else ()):
        totals, squares, lows, highs = zip(*(table[id] for table in tables), strict=True)
        mean = sum(totals) / size
        deviation = max(sum(squares) / size - mean**2, 0) ** 0.5
        seen[id] = _Seen(size, mean, deviation, min(lows), max(highs))
    return seen


def _survey(parts: Iterable[Rows]) -> tuple[int, list[int], list[list[float]]]:
    """The rows, the ids that all have, and each one's sum, sum of squares, least and greatest."""
    size, ids, sums = 0, np.empty(0, np.uint64), np.empty((0, 4))
    for rows in parts:
        if not size and len(rows.values):
            ids = np.unique(rows.keys[: rows.starts[1]])
            sums = np.tile([0, 0, np.inf, -np.inf], (len(ids), 1))
        size += rows.size
        if not len(ids) or not len(rows.values):
            return size, [], []
        entries = _first_entries(rows, ids)
        in_all = (entries >= 0).all(axis=0)
        ids, sums, x = ids[in_all], sums[in_all], rows.values[entries[:, in_all]].astype(np.float64)
        sums[:, :2] += np.column_stack([x.sum(axis=0), (x * x).sum(axis=0)])
        sums[:, 2] = np.minimum(sums[:, 2], x.min(axis=0))
        sums[:, 3] = np.maximum(sums[:, 3], x.max(axis=0))
    return size, ids.tolist(), sums.tolist()


def _first_entries(rows: Rows, ids: Array) -> Array:
    """For each row and each of the ascending ids, where the row first has it, or -1."""
    places = np.minimum(ids.searchsorted(rows.keys), len(ids) - 1)
    found = np.flatnonzero(ids[places] == rows.keys)[::-1]
    row_of = np.repeat(np.arange(rows.size), np.diff(rows.starts))
    entries = np.full((rows.size, len(ids)), -1)
    entries[row_of[found], places[found]] = found
    return entries
