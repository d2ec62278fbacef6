"""Sums over rows, from which the loss, the defaults and the intercept's start follow."""

from dataclasses import astuple, dataclass

import numpy as np

from looseknit.fm.kernels.compiling import Array
from looseknit.fm.rows import Rows


def is_other(labels: Array) -> Array:
    return (labels != 0) & (np.abs(labels) != 1)


@dataclass(frozen=True)
class RowTally:
    rows: int = 0
    entries: int = 0
    positive_rows: int = 0
    other_labels: int = 0
    """Rows whose label is not 0, 1 or -1."""
    weight: float = 0.0
    positive_weight: float = 0.0
    label_sum: float = 0.0
    label_squares: float = 0.0
    fractional_weights: int = 0
    weights_over_one: int = 0

    @staticmethod
    def of(rows: Rows) -> "RowTally":
        labels = rows.labels.astype(np.float64)
        weights = rows.all_weights().astype(np.float64)
        counts = int((labels > 0).sum()), int(is_other(labels).sum())
        weight, positive, total, squares = (
            float((weights * term).sum()) for term in (1, labels > 0, labels, labels * labels)
        )
        kinds = int((rows.weights % 1 != 0).sum()), int((rows.weights > 1).sum())
        sums = weight, positive, total, squares
        return RowTally(rows.size, len(rows.keys), *counts, *sums, *kinds)

    def __add__(self, other: "RowTally") -> "RowTally":
        return RowTally(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def with_weights_over(self, unit: float) -> "RowTally":
        fields = astuple(self)
        return RowTally(*fields[:4], *(weighted / unit for weighted in fields[4:8]), *fields[8:])

    @property
    def has_repeats(self) -> bool:
        """Whether the weights say how often each row occurred: they are whole, and from 1 up."""
        return not self.fractional_weights and 0 < self.weights_over_one < self.rows

    @property
    def mean_weight(self) -> float:
        return self.weight / self.rows

    @property
    def mean(self) -> float:
        return self.label_sum / self.weight

    @property
    def variance(self) -> float:
        variance = self.label_squares / self.weight - self.mean**2
        return variance if variance > 1e-12 * self.mean**2 else 0.0  # or it is only rounding
