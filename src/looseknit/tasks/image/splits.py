"""What a DATA argument holds, and which part of it is held out."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from looseknit.errors import UsageError
from looseknit.files.paths import explained, locate
from looseknit.tasks.image import folders, idx
from looseknit.tasks.image.digits import read_digits
from looseknit.tasks.image.sources import Pictures
from looseknit.tasks.parts import train_and_held_out

log = logging.getLogger(__name__)

_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz")


@dataclass(frozen=True)
class Split:
    """Each part is read only when it is wanted."""

    main: Callable[[], Pictures]
    held_out: Callable[[], Pictures] | None = None

    def to_score(self) -> Pictures:
        return (self.held_out or self.main)()


def find_split(data: str, labelled: bool = True) -> Split:
    with explained(data, "read"):
        exists = (path := locate(data)).exists()
    if data == "digits" and not exists:
        train, test = read_digits()
        return Split(lambda: train, lambda: test)
    if not exists:
        raise UsageError(f'{data} does not exist. Give a folder, an IDX file, or "digits".')
    parts = _parts(path) if path.is_dir() else [path]
    return Split(*(functools.partial(_read, part, labelled) for part in parts))


def _parts(folder: Path) -> list[Path]:
    if files := idx.image_files(folder):
        parts = train_and_held_out(files)
        if not parts and len(files) > 1:
            raise UsageError(f"{folder} has several sets of IDX files. Name one images file.")
        return parts or files
    inside = folders.subfolders(folder)
    parts = train_and_held_out(inside)
    # A folder named train that holds pictures, not classes, is itself a class: the vehicle.
    if not parts or (len(parts) < len(inside) and len(folders.subfolders(parts[0])) < 2):
        return [folder]
    if unused := [path.name for path in inside if path not in parts]:
        log.warning("%s: not read: %s. --val names data to score.", folder, ", ".join(unused))
    return parts


def _read(path: Path, labelled: bool) -> Pictures:
    if path.is_dir():
        return folders.read_classes(path) if labelled else folders.read_unlabelled(path)
    if idx.is_idx(path):
        return idx.read_idx(path, labelled)
    if path.name.lower().endswith(_ARCHIVES):
        raise UsageError(f"{path} is an archive. Unpack it, and give the folder.")
    if labelled:
        raise UsageError(f"{path} has no labels. Give a folder of class folders, or an IDX file.")
    return Pictures(str(path), [str(path)], labels=None)
