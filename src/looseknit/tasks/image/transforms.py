"""From a picture to a square of pixels. Random numbers come from `random`, which loaders seed."""

import math
import random
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Pixels = NDArray[Any]
"""Height, width, channels."""
Box = tuple[float, float, float, float]
"""Left, top, right, bottom."""

_CENTRE = 224 / 256


def square(
    bands: list[Image.Image], box: Box, size: int, resample: int = Image.Resampling.BILINEAR
) -> Pixels:
    resized = (band.resize((size, size), resample, box) for band in bands)
    return np.dstack([np.asarray(band) for band in resized])


def whole(width: int, height: int) -> Box:
    return 0, 0, width, height


def centre_crop(width: int, height: int, share: float = _CENTRE) -> Box:
    side = share * min(width, height)
    left, top = (width - side) / 2, (height - side) / 2
    return left, top, left + side, top + side


def random_crop(width: int, height: int) -> Box:
    """8% to 100% of the area, with sides from 3:4 to 4:3 (Szegedy et al., 2015)."""
    for _ in range(10):
        area = width * height * random.uniform(0.08, 1)
        aspect = (4 / 3) ** random.uniform(-1, 1)
        across, down = math.sqrt(area * aspect), math.sqrt(area / aspect)
        if across <= width and down <= height:
            left, top = random.uniform(0, width - across), random.uniform(0, height - down)
            return left, top, min(left + across, width), min(top + down, height)
    return centre_crop(width, height)


def shift(pixels: Pixels) -> Pixels:
    """By up to an eighth of the side each way, repeating the edge."""
    size = len(pixels)
    reach = max(size // 8, 1)
    for axis in (0, 1):
        offset = random.randint(-reach, reach)
        pixels = pixels.take(np.arange(offset, offset + size), axis, mode="clip")
    return pixels


def flip(pixels: Pixels) -> Pixels:
    return pixels[:, ::-1] if random.random() < 0.5 else pixels
