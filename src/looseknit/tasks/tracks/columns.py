"""Which of a table's columns are the frame, the id, the position and the class."""

import itertools
import re
from typing import NamedTuple

from looseknit.errors import UsageError, quoted
from looseknit.files.cells import Table
from looseknit.files.columns import listed, positions_of
from looseknit.files.header import has_header, is_number, names_of
from looseknit.tasks.tracks.settings import TrackReading

_POINT = ("frame", "id", "x", "y")
_BOX = ("frame", "id", "xmin", "ymin", "xmax", "ymax")
_DRONE = ("id", "xmin", "ymin", "xmax", "ymax", "frame", "lost", "occluded", "generated", "class")
_MOST_FIELDS = 7  # in a transposed table: a point's, a class, a height and the columns' numbers
# For each role, names in groups. A later group counts only if the table has none of an earlier one.
_USUAL = {
    "frame": (r"frame(id|no|nr|num|number|idx|index)?", r"fr?|t|time|(time)?step|timestamp"),
    "id": (r"(track|agent|ped|pedestrian|person|object|obj|vehicle)(id)?", r"id|p"),
    "x": (r"x", r"(pos|position|cent(er|re)|c)x|x(pos|position|cent(er|re)|m|px)"),
    "y": (r"y", r"(pos|position|cent(er|re)|c)y|y(pos|position|cent(er|re)|m|px)"),
    "class": (r"class|label", r"(agent|object)?(type|class)|category|kind"),
}


class Choice(NamedTuple):
    header: bool
    roles: dict[str, int]
    """Each with its column's position."""
    is_drone: bool


def choose_columns(table: Table, given: TrackReading) -> Choice:
    first, path = table.first_row, table.path
    numeric = list(map(is_number, first))
    header = has_header(table, given.label, [*(given.columns or ()), *(given.ignore or ())])
    names = names_of(table, header)
    is_named = names != names_of(table, header=False)

    def positions(columns: str | list[str] | None) -> list[int]:
        return positions_of(listed(columns, names), names, path)

    roles = dict(zip(["class"], positions(given.label), strict=False))
    taken = {*positions(given.ignore), *roles.values()}
    free = [n for n in range(len(names)) if n not in taken]
    is_drone = not given.columns and (
        "generated" in names or (not is_named and numeric == [True] * 9 + [False])
    )
    if is_named or is_drone:
        roles = (
            _by_name(table, {n: (names if is_named else _DRONE)[n] for n in free}, given) | roles
        )
    elif len(free) == 4 or (len(free) == 5 and not numeric[free[4]] and not roles):
        roles |= dict(zip((*_POINT, "class"), free, strict=False))
    if given.columns:
        if len(set(chosen := positions(given.columns))) != 4 or len(chosen) != 4:
            raise UsageError("--columns takes four: the frame, the id, x and y.")
        kept = {"class": roles["class"]} if roles.get("class", chosen[0]) not in chosen else {}
        roles = dict(zip(_POINT, chosen, strict=True)) | kept
    if not (wanted := next((w for w in (_POINT, _BOX) if roles.keys() >= set(w)), None)):
        _refuse_transposed(table)
        missing = ", ".join(role for role in _POINT if role not in roles)
        raise UsageError(
            f"{path}: no column is known to be {missing}. Give --columns FRAME ID X Y, by name or "
            f"by position from 1. The first row is {quoted(' | '.join(first))}."
        )
    return Choice(
        header, {r: n for r, n in roles.items() if r in (*wanted, "class", "lost")}, is_drone
    )


def _refuse_transposed(table: Table) -> None:
    if sum(map(is_number, table.first_row)) > 2 * _MOST_FIELDS:
        rows = sum(part.read([0]).size for part in itertools.islice(table.parts(False), 8))
        if len(_POINT) <= rows <= _MOST_FIELDS:
            raise UsageError(
                f"{table.path} has {rows} rows of {len(table.first_row):,} cells, and seems to be "
                "transposed. Save it with a row for each point: frame, id, x and y."
            )


def _by_name(table: Table, names: dict[int, str], given: TrackReading) -> dict[str, int]:
    bare = {n: re.sub(r"[\W_]", "", name) for n, name in names.items()}
    usual = {role: (role,) for role in (*_BOX, "lost")} | _USUAL
    if given.columns:
        usual = {"class": usual["class"]}
    roles = {}
    for role, groups in usual.items():
        matches = ([n for n, name in bare.items() if re.fullmatch(g, name)] for g in groups)
        found = next(filter(None, matches), [])
        if len(found) > 1 and not (role == "class" and given.label):
            both = " and ".join(quoted(names[n]) for n in found[:2])
            raise UsageError(f"{table.path}: {both} could each be the {role}. --ignore one.")
        if found:
            roles[role] = found[0]
    return roles
