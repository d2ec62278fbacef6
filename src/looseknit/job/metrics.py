"""Means and sums of numbers, tensors and dictionaries of them, by way of JSON."""

from collections.abc import Mapping
from typing import Any

import torch

from looseknit.errors import UsageError

_MOST_NUMBERS = 100_000


def to_plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): to_plain(item) for key, item in value.items()}
    try:
        with torch.no_grad():
            tensor = torch.as_tensor(value, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(
            f"job.mean takes numbers, tensors and dictionaries of them, not {value!r:.80}."
        ) from None
    if tensor.numel() > _MOST_NUMBERS:
        raise UsageError(f"job.mean takes up to {_MOST_NUMBERS:,} numbers. Use push_sum for more.")
    return tensor.tolist()


def combine(entries: list[tuple[Any, float]], like: Any, divide: bool) -> Any:
    """The weighted sum or mean, in the form of `like`. A key counts where it is present."""
    entries = [entry for entry in entries if entry[1]] or entries
    if all(isinstance(value, dict) for value, _ in entries):
        ours = {str(key): key for key in like} if isinstance(like, Mapping) else {}
        return {
            ours.get(name, name): combine(
                [(value[name], weight) for value, weight in entries if name in value],
                like[ours[name]] if name in ours else None,
                divide,
            )
            for name in dict.fromkeys(name for value, _ in entries for name in value)
        }
    try:
        values = torch.tensor([value for value, _ in entries], dtype=torch.float64)
    except (TypeError, ValueError):
        raise UsageError("The workers gave job.mean values of different shapes.") from None
    weights = torch.tensor([weight for _, weight in entries], dtype=torch.float64)
    result = torch.tensordot(weights, values, dims=1) / (weights.sum() if divide else 1)
    if isinstance(like, torch.Tensor):
        return result.to(like.device, like.dtype if like.is_floating_point() else torch.float64)
    return result.tolist()
