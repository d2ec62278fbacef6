"""What a DATA argument holds, and which part of it is held out."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from looseknit.errors import UsageError
from looseknit.tasks.image import folders, idx
from looseknit.tasks.image.digits import read_digits
from looseknit.tasks.image.sources import Pictures

_TRAIN = ("train", "training")
_HELD_OUT = ("val", "valid", "validation", "test", "testing", "t10k")  # the first found is used
_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz")


@dataclass(frozen=True)
class Split:
    """Each part is read only when it is wanted."""

    main: Callable[[], Pictures]
    held_out: Callable[[], Pictures] | None = None

    def to_score(self) -> Pictures:
        return (self.held_out or self.main)()


def find_split(data: str, labelled: bool = True) -> Split:
    path = Path(data)
    if data == "digits" and not path.exists():
        train, test = read_digits()
        return Split(lambda: train, lambda: test)
    if not path.exists():
        raise UsageError(f'{data} does not exist. Give a folder, an IDX file, or "digits".')
    parts = _parts(path) if path.is_dir() else [path]
    return Split(*(functools.partial(_read, part, labelled) for part in parts))


def _parts(folder: Path) -> list[Path]:
    if files := idx.image_files(folder):
        parts = _train_and_held_out({path: re.split(r"[-_.]", path.name) for path in files})
        if not parts and len(files) > 1:
            raise UsageError(f"{folder} has several sets of IDX files. Name one images file.")
        return parts or files
    inside = {path: [path.name] for path in folders.subfolders(folder)}
    parts = _train_and_held_out(inside)
    # A lone folder named train beside others is a class: the vehicle.
    return parts if len(parts) == 2 or (parts and len(inside) == 1) else [folder]


def _train_and_held_out(words: dict[Path, list[str]]) -> list[Path]:
    def named(names: tuple[str, ...]) -> list[Path]:
        return [path for name in names for path in words if name in map(str.lower, words[path])]

    train = named(_TRAIN)
    return train + named(_HELD_OUT)[:1] if len(train) == 1 else []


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
