"""Telling that a client's numbers are in other units than most clients'.

Each client votes for the scale of each of its columns. The votes are added up as updates are, so
they can go through the secure sum, and each client then compares itself with the median.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from looseknit.errors import UsageError, quoted
from looseknit.federated.aggregation import Total
from looseknit.federated.client_examples import in_whole_batches
from looseknit.federated.layout import Layout
from looseknit.federated.messages import RefusedError
from looseknit.federated.settings import RoundSettings
from looseknit.job.data.batches import IndexedBatches
from looseknit.tasks.table.settings import Scaling, TableColumns
from looseknit.tasks.table.summary import Summary, statistics_of
from looseknit.tasks.task import Examples

SURVEY = "scales"
"""The subject of the round in which clients vote."""

Norms = list[float | None]
"""The median scale of the targets, and then of each column, as a power of 2."""

_COLUMNS, _SAMPLED, _BATCH = 255, 256, 32
_BINS, _BINS_AN_OCTAVE = 256, 4
_FEWEST_VALUES = 8  # a column with fewer, such as a flag, has no scale to speak of
_LEEWAY = 3  # for one column, and for small numbers: both vary more, and do less harm
_TASKS_THAT_SCALE_THEMSELVES = ("image", "text", "lm", "tracks")


def has_units(description: dict[str, Any]) -> bool:
    return description["name"] not in _TASKS_THAT_SCALE_THEMSELVES


def ballot_layout() -> Layout:
    return Layout(nn.ParameterDict({SURVEY: torch.empty(1 + _COLUMNS, _BINS)}), private=False)


class Scales:
    """One client's. A scale is the size that nine tenths of the non-zero values are within."""

    _FEWEST_FOR_A_WHOLE = 1

    def __init__(self, examples: Examples) -> None:
        rows = np.unique(np.linspace(0, len(examples) - 1, _SAMPLED).astype(int)).tolist()
        plan = [(0, rows[first : first + _BATCH]) for first in range(0, len(rows), _BATCH)]
        inputs, targets = [], []
        for _, batch in IndexedBatches(in_whole_batches(examples)).read(0, plan):
            inputs.append(_sizes(batch[0]))
            targets.append(_sizes(batch[1]).ravel())
        self._is_a_table = batch[0].ndim == 2 and inputs[-1].shape[1] == batch[0].shape[1]
        columns = [np.concatenate(targets), *np.concatenate(inputs).T]
        self._levels, self._is_sure = np.full(1 + _COLUMNS, np.nan), np.zeros(1 + _COLUMNS, bool)
        for place, column in enumerate(columns):
            if len(values := np.sort(column[np.isfinite(column) & (column > 0)])):
                self._levels[place] = math.log2(values[int(0.9 * (len(values) - 1) + 0.5)])
                self._is_sure[place] = 1 + np.count_nonzero(np.diff(values)) >= _FEWEST_VALUES

    def votes(self) -> Tensor:
        places, votes = np.flatnonzero(self._is_sure), np.zeros((1 + _COLUMNS, _BINS), np.float32)
        bins = np.rint(self._levels[places] * _BINS_AN_OCTAVE) + _BINS // 2
        votes[places, bins.clip(0, _BINS - 1).astype(int)] = 1
        return torch.from_numpy(votes.ravel())

    def complaint(self, norms: Sequence[float | None], tolerance: float) -> str:
        """Empty if they are like most clients'."""
        gaps = self._levels - np.array(norms, dtype=float)
        gaps = np.where(self._is_sure, gaps, gaps.clip(min=0))  # a few values may all be small
        near, far = math.log2(tolerance), math.log2(tolerance * _LEEWAY)
        checks = [("targets", gaps[0], near)]
        if len(known := np.flatnonzero(np.isfinite(gaps[1:])) + 1) >= self._FEWEST_FOR_A_WHOLE:
            checks.append(("inputs", np.median(gaps[known]), near))
        if self._is_a_table:
            checks += [
                (f"inputs in column {self._name(int(n))}", gaps[n], far)
                for n in known
                if self._is_sure[n]
            ]
        for what, gap, most in checks:
            if gap > most or gap < -far:
                how = "larger" if gap > 0 else "smaller"
                return f"its {what} are about {2 ** abs(gap):,.0f} times {how} than most sites'"
        return ""

    def require_like(self, norms: Any, tolerance: float, source: str) -> None:
        try:
            why = self.complaint(norms, tolerance)
        except (ValueError, TypeError):
            raise RefusedError("its scales are malformed") from None
        if why:
            raise UsageError(
                f"{source} seems to be in other units: {why}. Convert it and try again. If it is "
                "right, the federation needs a higher --unit-tolerance."
            )

    def _name(self, place: int) -> str:
        return str(place)


class TableScales(Scales):
    """From a site's own summary. A scale is a column's root mean square, before any scaling."""

    _FEWEST_FOR_A_WHOLE = 3  # or the message would not name the column

    def __init__(self, summary: Summary, columns: TableColumns) -> None:
        norms = table_norms(statistics_of(summary, columns).scalings, columns)
        self._levels, self._names = np.array(norms, dtype=float), columns.of_kind("number")
        self._is_sure, self._is_a_table = np.isfinite(self._levels), True

    def _name(self, place: int) -> str:
        return quoted(self._names[place - 1])


def table_norms(scalings: dict[str, Scaling], columns: TableColumns) -> Norms:
    """Neither a date nor a flag has units."""
    norms: Norms = [None] * (1 + _COLUMNS)
    for place, name in enumerate([columns.label, *columns.of_kind("number")[:_COLUMNS]]):
        if (one := scalings.get(name)) and one.scale and not (one.scale == 1 and 0 < one.mean < 1):
            norms[place] = math.log2(math.hypot(one.mean, one.scale))
    return norms


def medians(ballots: Iterable[Tensor], liars: int) -> Norms:
    """Of two in the middle, the lower. With no `liars`, a ballot may be the sum of several."""
    votes = torch.zeros(1 + _COLUMNS, _BINS)
    for ballot in (ballot.view(-1, _BINS).round().float() for ballot in ballots):
        if liars:  # one vote a column
            most, bins = ballot.max(dim=1, keepdim=True)
            ballot = torch.zeros_like(votes).scatter_(1, bins, (most > 0).float())
        votes += ballot
    return [
        (int(np.argmax(row >= row[-1] / 2)) - _BINS // 2) / _BINS_AN_OCTAVE
        if row[-1] > 2 * liars
        else None
        for row in votes.cumsum(dim=1).numpy()
    ]


def norms_of(clients: Collection[Scales], settings: RoundSettings) -> Norms:
    return medians((scales.votes() for scales in clients), settings.liars_among(len(clients)))


def norms_from(total: Total, settings: RoundSettings) -> Norms:
    """Of a survey."""
    return medians(total.terms(), settings.liars_among(total.clients))


def _sizes(batch: Tensor) -> NDArray[np.float64]:
    """A row an example. Whole numbers are taken for codes, which have no units."""
    if not batch.is_floating_point() and not batch.is_complex():
        return np.zeros((len(batch), 0))
    table = batch.detach().to_dense().reshape(len(batch), -1)
    return table[:, :: 1 + (table.shape[1] - 1) // _COLUMNS].abs().double().cpu().numpy()
