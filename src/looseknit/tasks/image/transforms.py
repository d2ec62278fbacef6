"""From a picture to a square of pixels. Random numbers come from `random`, which loaders seed."""

import math
import random

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Pixels = NDArray[np.uint8]
"""Height, width, channels."""

_CENTRE = 224 / 256


def whole(picture: Image.Image, size: int) -> Image.Image:
    return picture.resize((size, size), Image.Resampling.BILINEAR)


def centre_crop(picture: Image.Image, size: int) -> Image.Image:
    side = _CENTRE * min(picture.size)
    left, top = (picture.width - side) / 2, (picture.height - side) / 2
    return _crop(picture, size, left, top, side, side)


def random_crop(picture: Image.Image, size: int) -> Image.Image:
    """8% to 100% of the area, with sides from 3:4 to 4:3 (Szegedy et al., 2015)."""
    for _ in range(10):
        area = picture.width * picture.height * random.uniform(0.08, 1)
        aspect = (4 / 3) ** random.uniform(-1, 1)
        width, height = math.sqrt(area * aspect), math.sqrt(area / aspect)
        if width <= picture.width and height <= picture.height:
            left = random.uniform(0, picture.width - width)
            top = random.uniform(0, picture.height - height)
            return _crop(picture, size, left, top, width, height)
    return centre_crop(picture, size)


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


def _crop(
    picture: Image.Image, size: int, left: float, top: float, width: float, height: float
) -> Image.Image:
    box = (left, top, min(left + width, picture.width), min(top + height, picture.height))
    return picture.resize((size, size), Image.Resampling.BILINEAR, box)
