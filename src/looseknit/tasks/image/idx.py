"""IDX files, the format of MNIST: a file of images, and beside it a file of labels."""

import math
import re
import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from looseknit.errors import UsageError
from looseknit.files.paths import reading
from looseknit.tasks.image.sources import Pictures

_UNSIGNED_BYTES = b"\x00\x00\x08"
_MOST_BYTES = 16 << 30
_READ_AT_ONCE = 1 << 24


def is_idx(path: Path) -> bool:
    return bool(re.search(r"(idx\d?|ubyte)(\.gz)?$", path.name.lower())) and path.is_file()


def image_files(folder: Path) -> list[Path]:
    """A file that is there both packed and unpacked counts once."""
    names = sorted(folder.glob("[!.]*"), reverse=True)
    files = {_stem(path): path for path in names if is_idx(path) and "images" in _stem(path)}
    return sorted(files.values())


def read_idx(path: Path, labelled: bool) -> Pictures:
    images = _read_array(path)
    if images.ndim == 4 and images.shape[3] == 1:
        images = images[..., 0]
    if not images.size or not (images.ndim == 3 or images.shape[3:] == (3,)):
        raise UsageError(
            f"{path} holds an array of shape {images.shape}, not images. "
            "Name the images file alone: its labels are found beside it."
        )
    if not labelled:
        return Pictures(str(path), images, labels=None)
    labels_path = _labels_file(path)
    labels = _read_array(labels_path)
    if labels.shape != images.shape[:1]:
        raise UsageError(
            f"{path} has {len(images)} images, but {labels_path} {labels.size} labels."
        )
    return Pictures(str(path), images, [str(label) for label in labels.tolist()])


def _stem(path: Path) -> str:
    return path.name.lower().removesuffix(".gz")


def _labels_file(images: Path) -> Path:
    wanted = re.sub(r"idx\d", "idx1", _stem(images).replace("images", "labels"))
    for path in sorted(images.parent.iterdir()):
        if _stem(path) == wanted and path != images:
            return path
    raise UsageError(
        f"{images} has no labels beside it. Name the two files like "
        "train-images-idx3-ubyte and train-labels-idx1-ubyte."
    )


def _read_array(path: Path) -> NDArray[np.uint8]:
    with reading(path) as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:3] != _UNSIGNED_BYTES or not 1 <= magic[3] <= 4:
            raise UsageError(f"{path} is not an IDX file of bytes. If it is gzipped, name it .gz.")
        sizes = file.read(4 * magic[3]).ljust(4 * magic[3], b"\xff")
        shape = struct.unpack(f">{magic[3]}I", sizes)
        if (count := math.prod(shape)) > _MOST_BYTES:
            raise UsageError(f"{path} is damaged, or over 16 GB. Use class folders for such data.")
        data = bytearray()
        while len(data) <= count and (piece := file.read(_READ_AT_ONCE)):
            data += piece
    if len(data) != count:
        how = "shorter" if len(data) < count else "longer"
        raise UsageError(f"{path} is {how} than its shape {shape} says. Copy it again.")
    return np.frombuffer(data, np.uint8).reshape(shape)
