"""From an image file to its upright pixels, with every bit that it has."""

import io
import struct
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from looseknit.errors import InputLostError, UsageError
from looseknit.files.paths import reading

Picture = Image.Image | NDArray[Any]
"""With over 8 bits a channel, an array of height, width and 1, 3 or 4 channels."""

# Not all that Pillow knows: for EPS, it would run Ghostscript.
_WANTED = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF", "PCX", "TGA")
_KNOWN = {end: name for end, name in Image.registered_extensions().items() if name in _WANTED}
_FORMATS = [name for name in _WANTED if name in _KNOWN.values()]

ENDINGS = tuple(sorted(_KNOWN))

_DAMAGE = (OSError, ValueError, SyntaxError, TypeError, struct.error, Image.DecompressionBombError)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def open_picture(path: Path) -> Picture:
    try:
        with reading(path) as file:
            content = file.read()
        return _decoded(content)
    except UsageError as error:
        raise InputLostError(str(error)) from None
    except _DAMAGE as error:
        unknown = isinstance(error, UnidentifiedImageError)
        cause = "its content is in no known format" if unknown else str(error).rstrip(".")
        raise InputLostError(
            f"{path} is not a readable image: {cause}. Remove or replace it."
        ) from None


def picture_from(given: object, name: str) -> Picture:
    """From a Pillow image, or pixels as [height, width] or [height, width, channels]."""
    if isinstance(given, Image.Image):
        return _upright(given)
    pixels = np.asarray(given)
    is_shaped = pixels.size and pixels.ndim > 1 and pixels.shape[2:] in ((), (3,), (4,))
    if not is_shaped or pixels.dtype not in (np.uint8, np.uint16, np.float32):
        raise UsageError(
            f"Input {name} is not a path, a Pillow image, or pixels of uint8, uint16 or float32."
        )
    return Image.fromarray(pixels) if pixels.dtype == np.uint8 else np.atleast_3d(pixels)


def _decoded(content: bytes) -> Picture:
    """Pillow keeps only the high bytes of 16-bit colour. In the other order it keeps the low."""
    image = Image.open(io.BytesIO(content), formats=_FORMATS)
    layout = _layout(image)
    if layout == "LA;16B":  # has no other order, but its four bytes pass for RGBA
        pairs = np.array(_upright(_laid_out(image, "RGBA"))).view(">u2")
        return pairs.astype(np.uint16)[..., [0, 0, 0, 1]]
    if layout[:-1] not in ("RGB;16", "RGBA;16", "RGBX;16"):
        return _upright(image)
    again = Image.open(io.BytesIO(content), formats=_FORMATS)
    high = np.asarray(_upright(_laid_out(image, layout)), np.uint16)
    return high << 8 | np.asarray(_upright(_laid_out(again, _swapped(layout))))


def _layout(image: Any) -> str:
    """How the file orders a pixel's bytes: Pillow's raw mode."""
    if not image.tile:
        return ""
    codec, _, _, arguments = image.tile[0]
    if codec == "ppm" and arguments[0] == "RGB" and arguments[1] > 255:
        return "RGB;16B"
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _swapped(layout: str) -> str:
    return layout[:-1] + _OTHER_ORDER[layout[-1]]


def _laid_out(image: Any, layout: str) -> Image.Image:
    for number, tile in enumerate(image.tile):
        if tile.codec_name == "ppm":  # which would round to 8 bits
            tile = tile._replace(codec_name="raw", args=layout)
        more = tile.args[1:] if isinstance(tile.args, tuple) else ()
        image.tile[number] = tile._replace(args=(layout, *more))
    return image


def _upright(image: Image.Image) -> Picture:
    """Only the orientation is read, so that no other damage to the EXIF block matters."""
    image.load()
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except _DAMAGE:
        turn = None
    image = image if turn is None else image.transpose(turn)
    return np.atleast_3d(np.asarray(image)) if image.mode[0] in "IF" else image
