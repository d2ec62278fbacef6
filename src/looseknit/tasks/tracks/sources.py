"""Naming the scenes that files of tracks hold."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from looseknit.errors import UsageError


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
