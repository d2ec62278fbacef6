"""Telling by their names which of a folder's entries is to train on, and which is held out."""

import re
import string
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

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


def part_of(file: Path, folder: Path) -> str | None:
    """By the first such word in its path inside the folder, or else by the folder's whole name."""
    inside = _words("/".join(file.parts[len(folder.parts) :]))
    words = [*inside, *(word.rstrip(string.digits) for word in inside), folder.name.lower()]
    part = next((word for word in words if word in (*_TRAIN, *_HELD_OUT_SHARDS)), None)
    return _TRAIN[0] if part in _TRAIN else part


def shards_by_part(parts: Sequence[tuple[Path, str | None]]) -> Shards:
    """A part may be many files. One that is held out is trained on only if there is no other."""

    def named(*names: str | None) -> list[Path]:
        return [file for file, part in parts if part in names]

    if len({part for _, part in parts}) < 2:
        return Shards([file for file, _ in parts], [], [])
    held_out = next(filter(None, map(named, _HELD_OUT_SHARDS)), [])
    return Shards(named(_TRAIN[0], None), held_out, named(*_HELD_OUT_SHARDS) * bool(named(None)))


def _words(name: str) -> list[str]:
    return re.split(r"[-_. /]", name.lower())
