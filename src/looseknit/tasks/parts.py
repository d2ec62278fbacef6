"""Telling by their names which of a folder's entries is to train on, and which is held out."""

import logging
import re
from pathlib import Path

log = logging.getLogger(__name__)

_TRAIN = ("train", "training")
# The first that is found is used.
_HELD_OUT = ("val", "valid", "validation", "dev", "eval", "test", "testing", "t10k")


def train_and_held_out(paths: list[Path]) -> list[Path]:
    """Nothing, unless exactly one is for training."""
    words = {path: _words(path.name) for path in paths}

    def named(names: tuple[str, ...]) -> list[Path]:
        return [path for name in names for path in paths if name in words[path]]

    train = named(_TRAIN)
    return train + named(_HELD_OUT)[:1] if len(train) == 1 else []


def shards_by_part(folder: Path, files: list[Path]) -> tuple[list[Path], list[Path]]:
    """A part may be many files. All are to train on, unless each one's path names its part."""
    parts: dict[str | None, list[Path]] = {}
    for file in files:
        words = _words("/".join(file.parts[len(folder.parts) :]))
        part = next((word for word in words if word in (*_TRAIN, *_HELD_OUT)), None)
        parts.setdefault(_TRAIN[0] if part in _TRAIN else part, []).append(file)
    held_out = next((parts[name] for name in _HELD_OUT if name in parts), None)
    if not held_out or _TRAIN[0] not in parts:
        return files, []
    if None in parts:
        log.warning(
            "%s belongs to no part, so all of %s is read, even %s. To keep them apart, name files.",
            *(parts[None][0], folder, held_out[0]),
        )
        return files, []
    return parts[_TRAIN[0]], held_out


def _words(name: str) -> list[str]:
    return re.split(r"[-_. /]", name.lower())
