"""A small network for small images."""

import math
from collections import OrderedDict

from torch import nn

_LARGEST_MAP = 8


def small_cnn(channels: int, size: int, classes: int) -> nn.Module:
    """Two 3x3 convolutions of 32 and 64 channels, then 256 hidden units."""
    side = math.ceil(size / 4)
    layers = OrderedDict(
        block1=_block(channels, 32),
        block2=_block(32, 64),
        shrink=nn.AdaptiveAvgPool2d(_LARGEST_MAP) if side > _LARGEST_MAP else nn.Identity(),
        flatten=nn.Flatten(),
        hidden=nn.Linear(64 * min(side, _LARGEST_MAP) ** 2, 256),
        relu=nn.ReLU(),
        fc=nn.Linear(256, classes),
    )
    return nn.Sequential(layers)


def _block(before: int, after: int) -> nn.Module:
    # Pooling commutes with ReLU, and leaves it a quarter of the work.
    return nn.Sequential(
        nn.Conv2d(before, after, 3, padding=1, bias=False),
        nn.BatchNorm2d(after),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.ReLU(),
    )
