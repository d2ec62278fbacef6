"""Pictures in folders, one folder a class."""

import logging
from pathlib import Path

from looseknit.errors import UsageError
from looseknit.files.paths import Entry, list_folder
from looseknit.tasks.image.sources import Pictures

log = logging.getLogger(__name__)

ENDINGS = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp")
_UNREAD_ENDINGS = (".heic", ".heif", ".avif", ".jxl", ".dcm")
_LITTER = (".", "__MACOSX", "@eaDir")
_DEEPEST = 32


def subfolders(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in _entries(folder) if entry.is_dir]


def read_classes(folder: Path) -> Pictures:
    paths: list[str] = []
    labels: list[str] = []
    empty = []
    for class_folder in subfolders(folder):
        found = _picture_files(class_folder)
        paths += found
        labels += [class_folder.name] * len(found)
        if not found:
            empty.append(class_folder.name)
    if not paths:
        raise UsageError(
            f"{folder} has no class folders with images in them. "
            f"Arrange them as {folder / 'CLASS' / 'picture.jpg'}, with any archive unpacked. "
            "If these have no labels, name only the folder that has."
        )
    if empty:
        log.warning("%s: left out folders with no images: %s.", folder, ", ".join(empty))
    if loose := sum(entry.name.lower().endswith(ENDINGS) for entry in _entries(folder)):
        log.warning("%s: left out %d images that are in no class folder.", folder, loose)
    return Pictures(str(folder), paths, labels)


def read_unlabelled(folder: Path) -> Pictures:
    if not (paths := _picture_files(folder)):
        raise UsageError(f"{folder} has no images. These endings are read: {' '.join(ENDINGS)}")
    return Pictures(str(folder), paths, labels=None)


def _picture_files(folder: Path, above: tuple[Path, ...] = ()) -> list[str]:
    if folder.resolve() in above or len(above) > _DEEPEST:
        raise UsageError(f"{folder} links to a folder above it, or is over {_DEEPEST} deep.")
    paths, unread = [], 0
    for entry in _entries(folder):
        if entry.is_dir:
            paths += _picture_files(folder / entry.name, (*above, folder.resolve()))
        elif entry.name.lower().endswith(ENDINGS):
            paths.append(entry.path)
        else:
            unread += entry.name.lower().endswith(_UNREAD_ENDINGS)
    if unread:
        log.warning("%s: left out %d images. Convert them to JPEG or PNG.", folder, unread)
    return paths


def _entries(folder: Path) -> list[Entry]:
    """Sorted, so that every worker and every machine sees one order."""
    return [entry for entry in list_folder(folder) if not entry.name.startswith(_LITTER)]
