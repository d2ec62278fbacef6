"""Choosing a few of many files or chunks."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

_Item = TypeVar("_Item")


def spread(items: Sequence[_Item], most: int) -> list[_Item]:
    """Evenly, from the first to the last."""
    return [items[round(at)] for at in np.linspace(0, len(items) - 1, min(most, len(items)))]
