"""AUC, sensitivity and specificity from counts, which add up over workers and sites."""

import torch
from torch import Tensor

ROC = "(roc)"
"""Among a task's scores, the name of those that `roc_scores` makes."""

MOST_CLASSES = 100
_BINS_IN_ALL = 8192
_FINEST, _REACH = 0.25, 7.0  # bins are even within 0.25 of 0, and widen from there up to 137


def roc_scores(log_odds: Tensor, said: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """Each is [examples, classes], for each class that is told from all the others."""
    return {ROC: torch.stack([log_odds.float(), said.float(), truth.float()], dim=-1)}


def count(scores: Tensor) -> Tensor:
    """[classes, truth, bins + 1]: a histogram of the log odds, then how many were said positive."""
    (log_odds, said, truth), classes = scores.cpu().unbind(-1), scores.shape[1]
    bins = min(_BINS_IN_ALL, 4 * _BINS_IN_ALL // classes)
    share = (log_odds.nan_to_num() / _FINEST).asinh() / (2 * _REACH) + 0.5
    starts = (2 * torch.arange(classes) + truth.long()) * (bins + 1)
    places = starts + (share * bins).clamp(0, bins - 1).long()
    places = torch.cat([places.flatten(), starts[said.bool()] + bins])
    return places.bincount(minlength=2 * classes * (bins + 1)).view(classes, 2, -1).double()


def figures(counts: Tensor) -> dict[str, float]:
    """Means over the classes. A figure is left out if no class has the examples that it needs."""
    negatives, positives = counts[..., :-1].unbind(1)
    false_alarms, hits = counts[..., -1].unbind(1)
    wins = (positives * (negatives.cumsum(1) - negatives / 2)).sum(1)  # a tie is half a win
    each = {
        "auc": wins / (positives.sum(1) * negatives.sum(1)),
        "sensitivity": hits / positives.sum(1),
        "specificity": 1 - false_alarms / negatives.sum(1),
    }
    return {name: x.nanmean().item() for name, x in each.items() if not x.isnan().all()}
