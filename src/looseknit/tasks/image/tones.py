"""Any picture as opaque grey or colour, from 0 for black to 255 for white."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from looseknit.errors import InputLostError
from looseknit.tasks.image.decoding import Picture
from looseknit.tasks.image.settings import Depth

Bands = list[Image.Image]
"""One image in mode L or RGB; or, so as to keep over 8 bits, one in mode F for each channel."""

_FULL_16_BITS = 65535
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)
_FAINT = 32  # a drawing that is on average this near to white would vanish on it
_OVEREXPOSED = 3  # times white, on average: no brighter picture, but another range
_LARGEST = 1e30


def depth_of(pixels: NDArray[Any]) -> Depth:
    return "float" if pixels.dtype.kind == "f" else "integer"


def peak_of(pixels: NDArray[Any], name: str) -> float:
    colour = pixels[..., :3]
    if not (peak := max(float(colour.max()), -float(colour.min()))) < _LARGEST:
        raise InputLostError(f"{name} has pixels that are NaN or infinite. Give them a value.")
    return peak


def white_levels(peaks: Iterable[tuple[Depth, float]]) -> dict[Depth, float]:
    """For each depth, the least usual range that holds its images, such as 4095 for 12 bits."""
    levels: dict[Depth, float] = {}
    for depth, peak in dict(sorted(peaks)).items():
        if depth == "float" and peak < 2:
            levels[depth] = peak if 0 < peak < 1 / 16 else 1.0
        else:
            levels[depth] = next(2.0**bits - 1 for bits in range(8, 128, 2) if peak < 2**bits)
    return levels


def require_known_range(
    pixels: NDArray[Any], name: str, levels: Mapping[Depth, float] | None, usual: float
) -> None:
    """With no level, 16 bits are taken as full, unless all are darker than a `usual` pixel."""
    peak, depth = peak_of(pixels, name), depth_of(pixels)
    if levels and depth in levels:
        fits = pixels[..., :3].mean(dtype=float) <= _OVEREXPOSED * levels[depth]
    else:
        least = 0 if levels is None or not peak else min(usual, 0.25)
        fits = depth == "integer" and least <= peak / _FULL_16_BITS <= 1
    if not fits:
        raise InputLostError(
            f"{name} has {depth} pixels of up to {peak:g}, a range that the run was not made for. "
            "Save it with 8 bits, or train with --white-level, the value that is white."
        )


def bands_of(picture: Picture, channels: int, levels: Mapping[Depth, float] | None) -> Bands:
    """With no `levels`, as the first release did: the high byte, and always on white."""
    if isinstance(picture, np.ndarray):
        if levels is not None:
            return _deep_bands(picture, channels, levels.get(depth_of(picture), _FULL_16_BITS))
        high = (picture // 256).clip(0, 255).astype(np.uint8)
        picture = Image.fromarray(high[..., 0] if high.shape[2] == 1 else high)
    if picture.has_transparency_data:
        picture = picture.convert("RGBA")
        shade = 255 if levels is None else _backdrop(np.asarray(picture))
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, (shade,) * 3), picture)
    return [picture.convert("L" if channels == 1 else "RGB")]


def is_grey(picture: Picture) -> bool:
    if isinstance(picture, np.ndarray):
        return bool(picture.shape[2] == 1)
    return picture.mode in ("1", "L", "LA")


def _deep_bands(pixels: NDArray[Any], channels: int, white: float) -> Bands:
    colour = (pixels[..., :3] * (255 / white)).astype(np.float32)
    if pixels.shape[2] == 4:
        alpha = pixels[..., 3:] / np.float32(1 if depth_of(pixels) == "float" else _FULL_16_BITS)
        colour = alpha * colour + (1 - alpha) * _backdrop(np.dstack([colour, alpha]))
    if colour.shape[2] > channels:
        colour = colour @ _LUMA
    return [Image.fromarray(colour[..., n % colour.shape[2]]) for n in range(channels)]


def _backdrop(rgba: NDArray[Any]) -> int:
    """White, or black behind a drawing that is itself white."""
    alpha = rgba[..., 3].astype(np.float32)
    return 0 if (alpha * (255 - rgba[..., :3].min(axis=2))).sum() < _FAINT * alpha.sum() else 255
