"""Predictions from margins, and how good they are."""

from typing import Final, NamedTuple

import numpy as np

from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.gradients import Objective
from looseknit.fm.rows import ALL_ONES, Rows
from looseknit.fm.team import Team

_ROWS_AT_ONCE = 1 << 16
_SIDES: Final = ("left", "right")


def outputs_of(margins: Array, objective: Objective) -> Array:
    """Log odds, or predicted labels."""
    return objective.offset + objective.scale * margins.astype(np.float64)


def probabilities(log_odds: Array) -> Array:
    return np.exp(-np.logaddexp(0, -log_odds))


class Scores:
    """Takes a worker's rows a part at a time. For the AUC it keeps each one's margin and weight."""

    def __init__(self, objective: Objective) -> None:
        self._objective, self._sums = objective, np.zeros(4)
        self._positives: list[_Ranked] = []
        self._negatives: list[_Ranked] = []

    def add(self, rows: Rows, margins: Array) -> None:
        for first in range(0, rows.size, _ROWS_AT_ONCE):
            part = slice(first, first + _ROWS_AT_ONCE)
            with np.errstate(all="ignore"):  # the caller looks for what is not finite
                self._add(margins[part], rows.labels[part], rows.weights[part])

    def over(self, team: Team) -> dict[str, float]:
        """Weighted by the rows' weights. With rows of one class there is no AUC."""
        size, weight, loss, right = team.total(self._sums).tolist()
        if not size:
            return {"examples": 0}
        if not self._objective.logistic:
            return {"examples": int(size), "rmse": (loss / weight) ** 0.5}
        scores = {"auc": self._auc(team), "logloss": loss / weight, "accuracy": right / weight}
        return {"examples": int(size)} | {k: v for k, v in scores.items() if v is not None}

    def _add(self, margins: Array, labels: Array, weights: Array) -> None:
        outputs, positive = outputs_of(margins, self._objective), labels > 0
        if self._objective.logistic:
            losses = np.logaddexp(0, np.where(positive, -outputs, outputs))
            for kept, chosen in ((self._positives, positive), (self._negatives, ~positive)):
                kept.append(_Ranked(margins[chosen], weights[chosen] if len(weights) else ALL_ONES))
        else:
            losses = (outputs - labels) ** 2
        factors = weights if len(weights) else np.ones(len(labels))
        terms = (1.0, losses, (outputs > 0) == positive)
        self._sums += (len(labels), *(np.sum(factors * term, dtype=np.float64) for term in terms))

    def _auc(self, team: Team) -> float | None:
        """The chance that a positive row outscores a negative one, with a tie as half."""
        negatives = team.concatenate(
            np.concatenate([ALL_ONES, *(n.margins for n in self._negatives)])
        )
        below = None
        if any(team.gather(any(len(part.weights) for part in self._negatives))):
            own = np.concatenate([ALL_ONES, *(part.each_weight() for part in self._negatives)])
            ordered = team.concatenate(own)[np.argsort(negatives)]
            below = np.append(0, np.cumsum(ordered, dtype=np.float64))
        negatives.sort()
        sums = np.zeros(2)
        for part in self._positives:
            order = np.argsort(part.margins)
            ends = [np.searchsorted(negatives, part.margins[order], side) for side in _SIDES]
            beaten = sum(ends if below is None else (below[end] for end in ends)) / 2
            weights = part.each_weight()[order].astype(np.float64)
            sums += (weights * beaten).sum(), weights.sum()
        wins, positives = team.total(sums)
        pairs = positives * (len(negatives) if below is None else below[-1])
        return float(wins / pairs) if pairs else None


class _Ranked(NamedTuple):
    margins: Array
    weights: Array

    def each_weight(self) -> Array:
        return self.weights if len(self.weights) else np.ones_like(self.margins)


def in_words(scores: dict[str, float]) -> str:
    named = (f"{name} {scores[name]:.4f}" for name in ("auc", "logloss", "rmse") if name in scores)
    return f"{', '.join(named)} on {scores['examples']:,} rows"
