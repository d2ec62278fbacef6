"""Telling by their names which of a folder's entries is to train on, and which is held out."""

import re
import string
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from looseknit.errors import UsageError

_TRAIN = ("train", "training")
# The first that is found is used.
_HELD_OUT = ("val", "valid", "validation", "dev", "eval", "test", "testing", "t10k")
_HELD_OUT_SHARDS = (*_HELD_OUT, "holdout", "heldout", "testset")


def train_and_held_out(paths: list[Path]) -> list[Path]:
    """Nothing, unless exactly one is for training."""
    words = {path: _words(path.name) for path in paths}

    def named(names: tuple[str, ...]) -> list[Path]:
        return [path for name in names for path in paths if name in words[path]]

    train = named(_TRAIN)
    return train + named(_HELD_OUT)[:1] if len(train) == 1 else []


class Shards(NamedTuple):
    train: list[Path]
    held_out: list[Path]
    """The one part that is scored."""
    doubtful: list[Path]
    """Set aside, though beside files that name no part: their names may be chance."""

    def require_train(self) -> list[Path]:
        if self.held_out and not self.train:
            raise UsageError(
                f"Every file is named as held out, such as {self.held_out[0]}. "
                "Add files to train on, or name those of one part themselves."
            )
        return self.train


def shards_by_part(files: Sequence[tuple[Path, Path]], are_named: bool) -> Shards:
    """Each file comes with the folder that it was named in. A part may be many files.

    A held-out part is trained on only if the user names its very files, and no others.
    """
    has_folders = len({folder for _, folder in files}) > 1  # a lone ~/dev tells no files apart
    parts = [(file, _part_of(file, folder, has_folders)) for file, folder in files]

    def named(*names: str | None) -> list[Path]:
        return [file for file, part in parts if part in names]

    if are_named and len({part for _, part in parts}) < 2:
        return Shards([file for file, _ in parts], [], [])
    held_out = next(filter(None, map(named, _HELD_OUT_SHARDS)), [])
    return Shards(named(_TRAIN[0], None), held_out, named(*_HELD_OUT_SHARDS) * bool(named(None)))


def _part_of(file: Path, folder: Path, by_folder: bool) -> str | None:
    """By the first such word in its path inside the folder, or else by the folder's whole name."""
    inside = _words("/".join(file.parts[len(folder.parts) :]))
    words = [*inside, *(word.rstrip(string.digits) for word in inside)]
    words += [folder.name.lower()] * by_folder
    part = next((word for word in words if word in (*_TRAIN, *_HELD_OUT_SHARDS)), None)
    return _TRAIN[0] if part in _TRAIN else part


def _words(name: str) -> list[str]:
    return re.split(r"[-_. /]", name.lower())
