"""Finding a table's columns as users name them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from looseknit.errors import UsageError, quoted, unknown_name


def plain(name: str) -> str:
    return name.strip().lower()


def position_of(column: str, names: Sequence[str], path: Path) -> int:
    return positions_of([column], names, path)[0]


def positions_of(columns: Iterable[str], names: Sequence[str], path: Path) -> list[int]:
    """By name, or else by position from 1. `names` are `plain`."""
    counts, known = Counter(names), {name: position for position, name in enumerate(names)}

    def find(column: str) -> int:
        if counts[plain(column)] > 1:
            raise UsageError(f"{path} has two columns named {quoted(column)}. Rename one.")
        if plain(column) in known:
            return known[plain(column)]
        if column.isdecimal() and 1 <= int(column) <= len(names):
            return int(column) - 1
        raise UsageError(f"{path}: {unknown_name('column', column, map(shown, names[:50]))}")

    return list(map(find, columns))


def listed(given: str | Sequence[str] | None, names: Sequence[str]) -> Iterable[str]:
    """Several may be given with commas between them."""
    if isinstance(given, str):
        return [given]
    return (
        part for one in given or () for part in ([one] if plain(one) in names else one.split(","))
    )


def shown(name: str) -> str:
    return quoted(name)[1:-1]
