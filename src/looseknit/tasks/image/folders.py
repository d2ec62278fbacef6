"""Pictures in folders, one folder a class."""

import logging
import os
import re
from pathlib import Path

from looseknit.errors import UsageError
from looseknit.files.paths import Entry, list_folder
from looseknit.files.splits import TEST, TRAIN, is_note, part_called
from looseknit.tasks.image.decoding import ENDINGS
from looseknit.tasks.image.sources import Pictures

log = logging.getLogger(__name__)

_LITTER = (".", "__MACOSX", "@eaDir")
_NOT_PICTURES = re.compile(
    r"\.(txt|md|rst|html?|pdf|docx?|xlsx?|[ct]sv|jsonl?|xml|ya?ml|toml|ini|cfg|log|db|cache|url"
    r"|lnk|xmp|aae|md5|sha256|py|ipynb|sh|mov|mp4|avi)$",
    re.IGNORECASE,
)
_DEEPEST = 32


def subfolders(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in _entries(folder) if entry.is_dir]


def read_classes(folder: Path) -> Pictures:
    paths: list[str] = []
    labels: list[str] = []
    empty = []
    for class_folder in subfolders(folder):
        found = picture_files(class_folder)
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
    refuse_loose_pictures(folder)
    if empty:
        log.warning("%s: left out folders with no images: %s.", folder, ", ".join(empty))
    return Pictures(str(folder), paths, labels)


def read_unlabelled(folder: Path) -> Pictures:
    if not (paths := picture_files(folder)):
        raise UsageError(f"{folder} has no images. These endings are read: {' '.join(ENDINGS)}")
    return Pictures(str(folder), paths, labels=None)


def picture_files(folder: Path, above: tuple[Path, ...] = ()) -> list[str]:
    if folder.resolve() in above or len(above) > _DEEPEST:
        raise UsageError(f"{folder} links to a folder above it, or is over {_DEEPEST} deep.")
    paths = []
    for entry in _entries(folder):
        if entry.is_dir:
            paths += picture_files(folder / entry.name, (*above, folder.resolve()))
        elif entry.name.lower().endswith(ENDINGS):
            paths.append(entry.path)
        elif not _NOT_PICTURES.search(entry.name) and not is_note(folder / entry.name):
            raise UsageError(
                f"{entry.path} could be an image, but only these endings are read: "
                f"{' '.join(ENDINGS)}. Convert or unpack it, or move it away."
            )
    return paths


def refuse_loose_pictures(folder: Path) -> None:
    for entry in _entries(folder):
        if not entry.is_dir and entry.name.lower().endswith(ENDINGS):
            raise UsageError(f"{entry.path} is in no class folder. Move it into one, or away.")


def refuse_held_out_inside(source: Pictures) -> None:
    """Such as cat/test/ or cat/test_7.jpg, or a test/ of unlabelled images among the classes."""
    paths = source.items if isinstance(source.items, list) else []
    inside = (path.removeprefix(source.origin).replace(os.sep, "/") for path in paths)
    # Numbers aside, a large set has few kinds of name.
    kinds = dict(zip((re.sub(r"\d+", "0", path) for path in inside), paths, strict=True))
    for kind, path in kinds.items():
        label, *folders, file = kind.strip("/").split("/")
        parts = {part_called(label), part_called(file.rpartition(".")[0])} & {TEST}
        if parts or set(map(part_called, folders)) - {None, TRAIN}:
            raise UsageError(
                f"{path} is named as held out, but is among the images to train on. Arrange them "
                "as train/CLASS/ and test/CLASS/, or if the name is chance, rename it."
            )


def _entries(folder: Path) -> list[Entry]:
    """Sorted, so that every worker and every machine sees one order."""
    return [entry for entry in list_folder(folder) if not entry.name.startswith(_LITTER)]
