"""Finding the files of tracks, and naming their scenes."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from looseknit.errors import UsageError
from looseknit.files.paths import find_files, list_folder, locate, plain_suffix
from looseknit.tasks.parts import train_and_held_out

# Stanford Drone keeps a picture and a video beside each file of annotations.
_NOT_TRACKS = (".jpg", ".jpeg", ".png", ".mov", ".mp4", ".avi", ".md", ".pdf")


def find_parts(data: Sequence[str]) -> tuple[list[Path], list[Path]]:
    """The files to train on, and those that folders set aside by their names."""
    train, held_out = list[Path](), list[Path]()
    for name in data:
        folder = locate(name)
        inside = [folder / entry.name for entry in list_folder(folder)] if folder.is_dir() else []
        parts = [_files_of(str(part)) for part in train_and_held_out(inside)] or [_files_of(name)]
        train += parts[0]
        held_out += [file for part in parts[1:] for file in part]
    return train, held_out


def scene_names(files: Sequence[Path]) -> list[str]:
    """A file's name, with as many of its folders as tell it from the others."""
    trails = [_trail(file) for file in files]
    for depth in range(1, max(map(len, trails), default=0) + 1):
        if len(set(names := ["-".join(trail[-depth:]) for trail in trails])) == len(files):
            return names
    for path, count in Counter(map(str, files)).items():
        if count > 1:
            raise UsageError(f"{path} is named twice. Name each scene once.")
    return list(map(str, files))


def _trail(file: Path) -> list[str]:
    *folders, name = file.absolute().parts[1:]
    stem = re.sub(r"(\.\w+)?(\.(gz|bz2|xz))?$", "", name, count=1)
    if stem == "annotations":
        return [*folders[:-2], "-".join(folders[-2:])]
    return [*folders, stem]


def _files_of(name: str) -> list[Path]:
    if (files := find_files([name])) == [locate(name)]:
        return files
    files = [f for f in files if plain_suffix(f) not in _NOT_TRACKS]
    files = [f for f in files if not f.name.lower().startswith(("readme", "license", "licence"))]
    if not files:
        raise UsageError(f"{name} holds no files of tracks.")
    return files
