"""Telling by their names which of a folder's entries is to train on, and which is held out."""

import re
from pathlib import Path

_TRAIN = ("train", "training")
# The first that is found is used.
_HELD_OUT = ("val", "valid", "validation", "dev", "eval", "test", "testing", "t10k")


def train_and_held_out(paths: list[Path]) -> list[Path]:
    """Nothing, unless exactly one is for training."""
    words = {path: re.split(r"[-_. ]", path.name.lower()) for path in paths}

    def named(names: tuple[str, ...]) -> list[Path]:
        return [path for name in names for path in paths if name in words[path]]

    train = named(_TRAIN)
    return train + named(_HELD_OUT)[:1] if len(train) == 1 else []
