"""What a sample weight of 1 is to an estimator, from one call of `partial_fit` to the next."""

from dataclasses import dataclass

import numpy as np

from looseknit.fm.kernels.compiling import Array

_FAR = 10.0


@dataclass(frozen=True)
class WeightScale:
    """Of the weights over 0 that were given on one scale."""

    rows: int = 0
    mean: float = 1.0
    least: float = np.inf
    most: float = 0.0
    are_whole: bool = True

    @property
    def unit(self) -> float:
        """Whole weights from 1 up say how often each row occurred."""
        return 1.0 if self.are_whole and self.least == 1 else self.mean

    def after(self, weights: Array) -> "WeightScale":
        """A part of a stream may well be heavier than the last. But if its weights sum to 1, or are
        far from all earlier ones, it has a scale of its own."""
        mean = float(weights.mean())
        is_normalised = len(weights) > 1 and abs(weights.sum() - 1) < 1e-5
        is_near = self.least / _FAR < mean < self.most * _FAR
        before = self if is_near and not is_normalised else WeightScale(mean=mean)
        rows = before.rows + len(weights)
        return WeightScale(
            rows,
            before.mean + (mean - before.mean) * len(weights) / rows,
            min(before.least, float(weights.min())),
            max(before.most, float(weights.max())),
            before.are_whole and not (weights % 1).any(),
        )
