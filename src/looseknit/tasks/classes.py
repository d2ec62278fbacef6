"""The classes of a run: those found in its data, or those listed in a file. Imports no torch."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from looseknit.errors import UsageError
from looseknit.files.paths import locate
from looseknit.files.spelling import folded
from looseknit.files.texts import read_lines

USUAL_LABELS = ("label", "labels", "class", "category", "target", "y")
_MOST_CLASSES = 100_000


class Classes(NamedTuple):
    names: list[str]
    codes: list[str]
    """What else the data may call each one. Empty if nothing."""


def label_of(cell: str) -> str:
    """One missing value makes pandas write 1 as 1.0."""
    whole = (cell := cell.strip()).removesuffix(".0")
    return whole if whole.removeprefix("-").isdecimal() else cell


def in_order(labels: Iterable[str]) -> list[str]:
    """Numbers by value, then names."""
    return sorted(set(labels), key=lambda x: (not x.isdecimal(), int(x) if x.isdecimal() else 0, x))


def in_brief(classes: Sequence[str]) -> str:
    return ", ".join(classes[:10]) + ", ..." * (len(classes) > 10)


def read_classes(name: str) -> Classes:
    """A name a line, which the data may number from 0; or a code, a tab and the name."""
    rows = [line.strip().split("\t") for line in read_lines(locate(name)) if line.strip()]
    names = [row[min(1, len(row) - 1)].strip() for row in rows]
    if not 2 <= len(names) == len({folded(name) for name in names}) <= _MOST_CLASSES:
        raise UsageError(
            f"{name} must list each class once, on a line of its own, and two or more."
        )
    if all(len(row) > 1 for row in rows):
        return Classes(names, [row[0].strip() for row in rows])
    numbered = not any(name.isdecimal() for name in names)
    return Classes(names, list(map(str, range(len(names)))) if numbered else [])
