"""Predictions from margins, and how good they are."""

import numpy as np

from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.gradients import Objective
from looseknit.fm.rows import Rows
from looseknit.fm.team import Team


def outputs_of(margins: Array, objective: Objective) -> Array:
    """Log odds, or predicted labels."""
    return objective.offset + objective.scale * margins.astype(np.float64)


def probabilities(log_odds: Array) -> Array:
    return np.exp(-np.logaddexp(0, -log_odds))


def auc(scores: Array, positive: Array, weights: Array) -> float | None:
    """The chance that a positive row outscores a negative one, with a tie as half. It is exact."""
    order = np.argsort(scores)
    ties = np.flatnonzero(np.append(True, np.diff(scores[order]) != 0))
    weights, positive = weights[order], positive[order]
    positives = np.add.reduceat(weights * positive, ties, dtype=np.float64)
    negatives = np.add.reduceat(weights * ~positive, ties, dtype=np.float64)
    pairs = positives.sum() * negatives.sum()
    beaten = np.cumsum(negatives) - negatives / 2
    return float((positives * beaten).sum() / pairs) if pairs else None


class Scores:
    """Takes a worker's rows a part at a time. For the AUC it keeps 9 bytes of each."""

    def __init__(self, objective: Objective) -> None:
        self._objective, self._sums = objective, np.zeros(4)
        self._ranked = [(np.empty(0, np.float32), np.empty(0, bool), np.empty(0, np.float32))]

    def add(self, rows: Rows, margins: Array) -> None:
        outputs, positive = outputs_of(margins, self._objective), rows.labels > 0
        weights = rows.weights.copy() if len(rows.weights) else np.ones(rows.size, np.float32)
        with np.errstate(all="ignore"):  # the caller looks for what is not finite
            if self._objective.logistic:
                losses = np.logaddexp(0, np.where(positive, -outputs, outputs))
                self._ranked.append((margins, positive, weights))
            else:
                losses = (outputs - rows.labels) ** 2
            terms = (1.0, losses, (outputs > 0) == positive)
            self._sums += (rows.size, *(np.sum(weights * t, dtype=np.float64) for t in terms))

    def over(self, team: Team) -> dict[str, float]:
        """Weighted by the rows' weights. With rows of one class there is no AUC."""
        size, weight, loss, right = team.total(self._sums).tolist()
        if not size:
            return {"examples": 0}
        if not self._objective.logistic:
            return {"examples": int(size), "rmse": (loss / weight) ** 0.5}
        ranked = (
            team.concatenate(np.concatenate(part)) for part in zip(*self._ranked, strict=True)
        )
        with np.errstate(all="ignore"):
            area = auc(*ranked)
        scores = {"auc": area, "logloss": loss / weight, "accuracy": right / weight}
        return {"examples": int(size)} | {k: v for k, v in scores.items() if v is not None}


def in_words(scores: dict[str, float]) -> str:
    named = (f"{name} {scores[name]:.4f}" for name in ("auc", "logloss", "rmse") if name in scores)
    return f"{', '.join(named)} on {scores['examples']:,} rows"
