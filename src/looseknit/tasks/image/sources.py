"""Sets of pictures, before any resizing."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from looseknit.files.paths import locate
from looseknit.redaction import without_secrets
from looseknit.tasks.image.decoding import Picture, open_picture, picture_from


@dataclass(frozen=True)
class Pictures:
    """Picture i has class `labels[i]`, where there are labels."""

    origin: str
    items: Sequence[Any] | NDArray[np.uint8]
    """Paths of files, pictures, or the pixels of all."""
    labels: Sequence[str] | None

    def __len__(self) -> int:
        return len(self.items)

    def name(self, index: int) -> str:
        item = self.items[index]
        return without_secrets(item if isinstance(item, str) else f"{self.origin}#{index}")

    def checksum(self) -> int:
        """Of the labels, and of the pixels or the files' names."""
        labels = zlib.crc32(repr(self.labels).encode())
        if isinstance(self.items, np.ndarray):
            return zlib.crc32(np.ascontiguousarray(self.items).data, labels)
        return zlib.crc32(repr([item.rpartition("/")[2] for item in self.items]).encode(), labels)

    def open(self, index: int) -> Picture:
        item = self.items[index]
        if isinstance(self.items, np.ndarray):
            return Image.fromarray(item)
        return open_picture(locate(item)) if isinstance(item, str) else item


def picture_of(given: object, name: str) -> Pictures:
    """From a path, a Pillow image, or pixels."""
    if isinstance(given, str | Path):
        return Pictures(str(given), [str(given)], None)
    return Pictures(name, [picture_from(given, name)], None)
