"""Sets of pictures, before any resizing."""

import io
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from looseknit.errors import InputLostError, UsageError
from looseknit.files.paths import locate, reading

_DAMAGE = (OSError, ValueError, SyntaxError, TypeError, struct.error, Image.DecompressionBombError)
# Not all that Pillow knows: for EPS, it would run Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF", "PCX", "TGA")
_KNOWN = {end: name for end, name in Image.registered_extensions().items() if name in _FORMATS}

ENDINGS = tuple(sorted(_KNOWN))


@dataclass(frozen=True)
class Pictures:
    """Picture i has class `labels[i]`, where there are labels."""

    origin: str
    items: Sequence[str] | NDArray[np.uint8]
    """Paths of files, or the pixels themselves."""
    labels: Sequence[str] | None

    def __len__(self) -> int:
        return len(self.items)

    def name(self, index: int) -> str:
        item = self.items[index]
        return item if isinstance(item, str) else f"{self.origin}#{index}"

    def checksum(self) -> int:
        """Of the labels, and of the pixels or the files' names."""
        labels = zlib.crc32(repr(self.labels).encode())
        if isinstance(self.items, np.ndarray):
            return zlib.crc32(np.ascontiguousarray(self.items).data, labels)
        return zlib.crc32(repr([item.rpartition("/")[2] for item in self.items]).encode(), labels)

    def open(self, index: int) -> Image.Image:
        """In mode L or RGB."""
        item = self.items[index]
        return open_picture(locate(item)) if isinstance(item, str) else Image.fromarray(item)


def open_picture(path: Path) -> Image.Image:
    """As a viewer shows it: upright, and with white behind what is transparent."""
    try:
        with reading(path) as file:
            content = io.BytesIO(file.read())
        with Image.open(content, formats=[f for f in _FORMATS if f in _KNOWN.values()]) as opened:
            picture = ImageOps.exif_transpose(opened)
    except UsageError as error:
        raise InputLostError(str(error)) from None
    except _DAMAGE as error:
        unknown = isinstance(error, UnidentifiedImageError)
        cause = "its content is in no known format" if unknown else str(error).rstrip(".")
        raise InputLostError(
            f"{path} is not a readable image: {cause}. Remove or replace it."
        ) from None
    if opened.format == "PPM" and picture.mode == "I":  # which has 16 bits at most
        picture = picture.convert("I;16")
    return _flattened(picture, path)


def picture_of(given: object, name: str) -> Pictures:
    """From a path, a Pillow image, or bytes as [height, width] or [height, width, channels]."""
    if isinstance(given, str | Path):
        return Pictures(str(given), [str(given)], None)
    if not isinstance(given, Image.Image):
        pixels = np.asarray(given)
        if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
            raise UsageError(f"Input {name} is not a path, a Pillow image, or uint8 pixels.")
        given = Image.fromarray(pixels)
    return Pictures(name, np.asarray(_flattened(ImageOps.exif_transpose(given), name))[None], None)


def _flattened(picture: Image.Image, name: object) -> Image.Image:
    if picture.mode in ("I", "F"):
        raise UsageError(f"{name} has 32-bit pixels of no fixed range. Save it with 8 or 16 bits.")
    if picture.mode.startswith("I;16"):  # `convert` would clip it to white
        return Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    mode = "L" if picture.mode in ("1", "L", "LA") else "RGB"
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert(mode)
