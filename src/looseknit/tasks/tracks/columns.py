"""Which of a table's columns are the frame, the id, the position and the class."""

import re
from typing import NamedTuple

from looseknit.errors import UsageError, quoted
from looseknit.files.cells import Table
from looseknit.files.columns import listed, plain, position_of
from looseknit.tasks.tracks.settings import TrackReading

NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?"

_POINT = ("frame", "id", "x", "y")
_BOX = ("frame", "id", "xmin", "ymin", "xmax", "ymax")
_DRONE = ("id", "xmin", "ymin", "xmax", "ymax", "frame", "lost", "occluded", "generated", "class")
# For each role, names in groups. A later group counts only if the table has none of an earlier one.
_USUAL = {
    "frame": (r"frame(id|no|nr|num|number|idx|index)?", r"f|t|time|(time)?step|timestamp"),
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
    numeric = [bool(re.fullmatch(NUMBER, plain(cell).replace(",", "."))) for cell in first]
    header = table.always_has_header or not any(numeric)
    names = list(map(plain, first)) if header else [str(n + 1) for n in range(len(first))]

    def positions(columns: str | list[str] | None) -> list[int]:
        return [position_of(column, names, path) for column in listed(columns, names)]

    roles = dict(zip(["class"], positions(given.label), strict=False))
    free = [n for n in range(len(names)) if n not in (*positions(given.ignore), *roles.values())]
    is_drone = not given.columns and (
        "generated" in names or (not header and numeric == [True] * 9 + [False])
    )
    if header or is_drone:
        roles = _by_name(table, {n: (names if header else _DRONE)[n] for n in free}, given) | roles
    elif len(free) == 4 or (len(free) == 5 and not numeric[free[4]] and not roles):
        roles |= dict(zip((*_POINT, "class"), free, strict=False))
    if given.columns:
        if len(set(chosen := positions(given.columns))) != 4 or len(chosen) != 4:
            raise UsageError("--columns takes four: the frame, the id, x and y.")
        kept = {"class": roles["class"]} if roles.get("class", chosen[0]) not in chosen else {}
        roles = dict(zip(_POINT, chosen, strict=True)) | kept
    if not (wanted := next((w for w in (_POINT, _BOX) if roles.keys() >= set(w)), None)):
        missing = ", ".join(role for role in _POINT if role not in roles)
        raise UsageError(
            f"{path}: no column is known to be {missing}. Give --columns FRAME ID X Y, by name or "
            f"by position from 1. The first row is {quoted(' | '.join(first))}."
        )
    return Choice(
        header, {r: n for r, n in roles.items() if r in (*wanted, "class", "lost")}, is_drone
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
