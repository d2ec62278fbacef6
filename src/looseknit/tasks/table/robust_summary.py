"""Scaling and categories from several owners' summaries, of which some may be lies."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from looseknit.tasks.table.settings import FEWEST_ROWS, Scaling, TableColumns
from looseknit.tasks.table.summary import (
    HASHES,
    ColumnMoments,
    Statistics,
    Summary,
    parts_of,
    rounded_scaling,
    statistics_of,
    varies,
)


def agreed_statistics(
    summaries: Sequence[Summary], columns: TableColumns, liars: int
) -> Statistics:
    """With no `liars`, those of the sum. Otherwise owners count equally, but for the extremes."""
    if not liars:
        return statistics_of(np.sum(summaries, axis=0), columns)
    owners = [parts_of(summary, columns) for summary in summaries]
    sizes = [max(owner.rows, 1) for owner in owners]
    rows = round(len(owners) * _trimmed(sizes, liars))
    each = np.array(
        [np.clip(o.classes, 0, size) / size for o, size in zip(owners, sizes, strict=True)]
    )
    shares = [_trimmed(of_class, liars) for of_class in each.T.tolist()]
    scalings, buckets = {}, {}
    for name in owners[0].moments:
        moments = [owner.moments[name] for owner in owners]
        gaps = _trimmed([size - m.values for size, m in zip(sizes, moments, strict=True)], liars)
        if len(known := [one for one in moments if one.values > 0]) > liars:
            scaling = _scaling(known, liars, has_gaps=len(owners) * gaps >= FEWEST_ROWS)
            if scaling.scale or scaling.has_gaps:
                scalings[name] = scaling
    for name in owners[0].counts:
        holders = Counter(n for o in owners for n in np.flatnonzero(o.counts[name] > 0).tolist())
        kept = sorted(bucket for bucket, count in holders.items() if count > liars)
        if len(kept) > HASHES or sum(varies(o.counts[name][kept], o.rows) for o in owners) > liars:
            buckets[name] = kept
    classes = [round(rows * share / (sum(shares) or 1)) for share in shares]
    return Statistics(rows, classes, scalings, buckets)


def _scaling(known: list[ColumnMoments], liars: int, has_gaps: bool) -> Scaling:
    """Where few owners have a column, liars can flatten it, but never make its values huge."""
    mean = _trimmed([float(one.mean) for one in known], min(liars, (len(known) - 1) // 2))
    spreads = [one.variance + (float(one.mean) - mean) ** 2 for one in known]
    scale = math.sqrt(_trimmed(spreads, liars))
    is_flag = _trimmed([not one.is_flag for one in known], liars) == 0
    return rounded_scaling(mean, scale, is_flag, has_gaps)


def _trimmed(values: Sequence[float], cut: int) -> float:
    """The mean without `cut` at each end. If that leaves none, the next above the lowest `cut`."""
    kept = sorted(values)[cut : max(len(values) - cut, cut + 1)]
    return kept[0] + math.fsum(value - kept[0] for value in kept) / len(kept)
