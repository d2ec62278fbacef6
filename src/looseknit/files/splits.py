"""Telling by their names which files are to train on, and which are held out. One rule for all."""

import functools
import glob
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from looseknit.errors import UsageError
from looseknit.files.paths import find_files, list_folder, locate

log = logging.getLogger(__name__)

TRAIN, VALIDATION, TEST = "train", "validation", "test"

_NAMES = {
    TRAIN: r"(x|y|my)?train(ing|val)?",
    VALIDATION: r"[xy]?val|[xy]?valid|validation|dev|eval(uation)?",
    TEST: r"(dev|x|y|my)?test(ing|a|b)?|tst|t10k|h[eo]ld.?out",
}
_PART = re.compile("(?:" + "|".join(f"(?P<{p}>{n})" for p, n in _NAMES.items()) + ")(?:set|data)?")
_WORD = re.compile(r"t10k|h[eo]ld[-_ ]out|[^\W\d_]+")
_PARTITION = re.compile(r"(\w[\w .%-]*)=(.*)")
_KEY_OF_A_SPLIT = re.compile(
    r".*split(s|name|type)?|(data)?(subset|set|fold|part|partition|usage)(name|type)?"
)
_LIBSVM_TEST = re.compile(r"\.t(\.(gz|bz2|xz))?$")
_NOTE = re.compile(
    r"(readme|licen[cs]e|citation|dataset_(infos?|dict))(\.|$)|(thumbs\.db|desktop\.ini)$|~\$", re.I
)
_NOT_DATA = re.compile(r"\.(md|pdf|html|py|ipynb|sh|md5|sha256|jpe?g|png|mov|mp4|avi)$", re.I)
_TABLE = re.compile(r"\.([ct]sv|jsonl|parquet|svm)\b", re.I)
_BY_CHANCE = 0.1
"""Where a smaller share of a folder's files name a part, it is not laid out in parts."""

Finder = Callable[[str], list[Path]]
"""Gives the data that an argument stands for: files, or for images folders."""


class Parts(NamedTuple):
    train: list[Path]
    validation: list[Path]
    test: list[Path]

    @property
    def held_out(self) -> list[Path]:
        """What is scored. Beside validation files, test files stay unseen."""
        return self.validation or self.test

    @property
    def sample(self) -> list[Path]:
        """To tell what the data is like. A federation's server may have held-out data alone."""
        return self.train or self.held_out

    def require_train(self) -> list[Path]:
        if self.test and not self.train:
            raise UsageError(
                f"{self.test[0]} is named for testing, so it is never trained on, and nothing is "
                "named for training. Name the data to train on, and give this as --val; or if "
                "the name is chance, rename it."
            )
        return self.train

    def to_train(self) -> list[Path]:
        """Also tells the user what is left out."""
        train = self.require_train()
        if aside := [*self.validation, *self.test]:
            more = f" and {len(aside) - 3:,} more" * (len(aside) > 3)
            log.info("Held out by name: %s%s.", ", ".join(map(str, aside[:3])), more)
        return train


def data_files(name: str, directory: Path = Path()) -> list[Path]:
    """A file as it is named, or those of a folder or a pattern that could be data."""
    if (files := find_files([name], directory)) == [locate(name, directory)]:
        return files
    files = [file for file in files if not is_note(file) and not _NOT_DATA.search(file.name)]
    if not files:
        raise UsageError(f"{name} holds no data for this task, only notes, code or pictures.")
    return files


def is_note(file: Path) -> bool:
    return bool(_NOTE.match(file.name)) and (file.name[0] == "~" or not _TABLE.search(file.name))


def find_parts(data: Sequence[str], find: Finder = data_files, directory: Path = Path()) -> Parts:
    """Names count however the files are given, since a shell turns `data/*` into a list."""
    named = _with_parts(data, find, directory)
    train, validation, test = (
        [path for path, part in named if (part or TRAIN) == wanted]
        for wanted in (TRAIN, VALIDATION, TEST)
    )
    # With nothing else to tell them from, validation files are all that the user can mean.
    return Parts(train, validation, test) if train or test else Parts(validation, [], [])


def files_to_score(
    data: Sequence[str], labelled: bool, find: Finder = data_files, directory: Path = Path()
) -> list[Path]:
    """All, but of a split folder its held-out part. To predict, it must name a training part."""
    files = []
    for name in data:
        named = _with_parts([name], find, directory)
        parts = {part for _, part in named}
        is_split = TRAIN in parts or (labelled and None in parts)
        held_out = next((part for part in (VALIDATION, TEST) if is_split and part in parts), None)
        files += [path for path, part in named if held_out in (None, part)]
    return files


def require_unseen(train: Iterable[Path], val: Iterable[Path]) -> None:
    """To score just what is trained on is on purpose. To score a part of it is a slip."""
    trained, scored = ({path.resolve() for path in paths} for paths in (train, val))
    if trained != scored and (both := trained & scored):
        raise UsageError(
            f"{min(both, key=str)} is in both DATA and --val. Move it, or leave one of them out."
        )


def part_named(name: str) -> str | None:
    """The last such word counts, as in ab_test_train.csv, unless the first is for testing."""
    parts = [found and found.lastgroup for found in map(_PART.fullmatch, _words(name))]
    if parts[:1] == [TEST] or _LIBSVM_TEST.search(name):
        return TEST
    return next(filter(None, reversed(parts)), None)


def part_called(name: str) -> str | None:
    """If the name says nothing else."""
    return part_named(name) if len(_words(name)) == 1 else None


def _with_parts(
    data: Sequence[str], find: Finder, directory: Path
) -> list[tuple[Path, str | None]]:
    found = [(find(name), _folder_of(locate(name, directory))) for name in data]
    has_folders = len({folder for _, folder in found}) > 1
    by_twin, of_folder, named = functools.cache(_part_by_twin), functools.cache(_part_of_folder), []
    for name, (paths, folder) in zip(data, found, strict=True):
        inside = []
        for path in paths:
            depth = len(path.parts) - len(folder.parts)
            between = map(of_folder, itertools.islice(path.parents, max(depth - 1, 0)))
            inside.append(_least_seen([part_named(path.name), *between]) if depth > 0 else None)
        _refuse_strays(name, paths, inside)
        above = [by_twin(one) for one in (folder, *folder.parents)]
        # A lone ~/dev tells no files apart, and test/ may be only where the user tries things.
        own = of_folder(folder) if _PARTITION.fullmatch(folder.name) else part_called(folder.name)
        if not has_folders and not (own == TEST and locate(name, directory) == folder):
            own = None
        named += [
            (path, _least_seen([part or own, *above]))
            for path, part in zip(paths, inside, strict=True)
        ]
    return named


def _folder_of(given: Path) -> Path:
    if given.is_dir():
        return given
    if given.exists():
        return given.parent
    return next(
        (one for one in given.parents if not glob.has_magic(str(one)) or one.exists()), given
    )


def _least_seen(parts: Iterable[str | None]) -> str | None:
    found = set(parts)
    return next((part for part in (TEST, VALIDATION, TRAIN) if part in found), None)


def _part_of_folder(folder: Path) -> str | None:
    """A partition, key=value, is a cell of its rows, as arm=test is, unless the key is a split."""
    if not (partition := _PARTITION.fullmatch(folder.name)):
        return part_named(folder.name)
    key, value = partition.groups()
    if flagged := part_called(re.sub(r"(?i)^is[_ -]?", "", key)):
        is_flag = key.lower().startswith("is") or not value.isdecimal()
        if is_flag and value.lower() in ("1", "true", "0", "false"):
            other = TEST if flagged == TRAIN else TRAIN
            return flagged if value.lower() in ("1", "true") else other
    if not (part := part_named(value)) or _KEY_OF_A_SPLIT.fullmatch("".join(_words(key))):
        return part
    beside = (name.partition("=") for name in _folders_beside(folder))
    return part if any(k == key and part_called(v) == TRAIN for k, _, v in beside) else None


def _part_by_twin(folder: Path) -> str | None:
    """The name of a folder that holds the data counts if it has a twin, as seg_test seg_train."""
    if (part := _part_of_folder(folder)) not in (VALIDATION, TEST):
        return None
    rest, beside = _other_words(folder.name), _folders_beside(folder)
    has_twin = any(_other_words(name) == rest and part_named(name) == TRAIN for name in beside)
    return part if has_twin else None


def _folders_beside(folder: Path) -> list[str]:
    try:
        return [entry.name for entry in list_folder(folder.parent) if entry.is_dir]
    except UsageError:
        return []


def _refuse_strays(name: str, paths: list[Path], parts: list[str | None]) -> None:
    """Such a file may well be the whole that was split, or have no labels."""
    is_split = TRAIN in parts and (VALIDATION in parts or TEST in parts)
    if is_split and 0 < parts.count(None) <= (1 - _BY_CHANCE) * len(parts):
        raise UsageError(
            f"{name} has parts for training and held out, and {paths[parts.index(None)]} is named "
            "as neither. Move it away, put train in its name, or name each part yourself."
        )


def _words(name: str) -> list[str]:
    return _WORD.findall(re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name).lower())


def _other_words(name: str) -> list[str]:
    return [word for word in _words(name) if not _PART.fullmatch(word)]
