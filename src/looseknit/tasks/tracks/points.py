"""A file's points, from any of the task's formats."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from looseknit.errors import UsageError, quoted
from looseknit.files.cells import Cells, Table
from looseknit.files.chunks import first_chunk
from looseknit.files.delimited import Delimited
from looseknit.files.parquet import Parquet, is_parquet
from looseknit.files.texts import read_lines
from looseknit.tasks.tracks.columns import choose_columns
from looseknit.tasks.tracks.settings import TrackReading

_DRONE_STEP = 12  # 0.4 s at 30 frames a second
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$"
_UNKNOWN = r"^(\?|nan|na|n/a|null|none|)$"
_FEWEST_STEPS = 10
_LARGEST = 1e15  # whole numbers are exact up to here

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]


class Names(NamedTuple):
    """A name for each point."""

    codes: Indices
    names: list[str]


class Points(NamedTuple):
    frames: Indices
    agents: Names
    xy: Floats
    """NaN where the agent is out of view."""
    classes: Names
    """An empty name is no class."""
    step: int | None = None
    """That of the format, if it has one."""


def read_points(path: Path, given: TrackReading) -> Points:
    table = open_table(path)
    return _from_table(table, given) if table else points_of(*_read_ndjson(path))


def open_table(path: Path) -> Table | None:
    """None for TrajNet++."""
    if is_parquet(path):
        return Parquet(path)
    return None if first_chunk(path).text.lstrip().startswith(b"{") else Delimited(path, least=4)


def points_of(rows: Sequence[Sequence[object]], place: Callable[[int], str]) -> Points:
    """Each row is a frame, an id, x, y and perhaps a class."""
    for number, row in enumerate(rows):
        if len(row) not in (4, 5):
            raise UsageError(f"{place(number)}: a point is frame, id, x, y and perhaps a class.")
    columns = [
        pa.array([_as_cell(row[n]) if n < len(row) else "" for row in rows], pa.string())
        for n in range(5)
    ]
    roles = ("frame", "id", "x", "y", "class")
    return _assembled([_parsed(roles, Cells(len(rows), columns, {}, place), "", False)])


def _as_cell(value: object) -> str:
    return "" if value is None else str(value).encode(errors="replace").decode()


def _read_ndjson(path: Path) -> tuple[list[list[object]], Callable[[int], str]]:
    """TrajNet++'s scenes are only windows on its tracks, so they are passed over."""
    rows, lines = [], []
    for number, line in enumerate(read_lines(path), start=1):
        try:
            record: Any = json.loads(line) if line.strip() else {"scene": None}
            if "scene" not in record and record["track"].get("prediction_number") is None:
                rows.append([record["track"][key] for key in "fpxy"])
                lines.append(number)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise UsageError(
                f"{path}, line {number}: {quoted(line)} is not TrajNet++. "
                'Each line is a "scene", or a "track" with f, p, x and y.'
            ) from None
    return rows, lambda row: f"{path}, line {lines[row]}"


def _from_table(table: Table, given: TrackReading) -> Points:
    if not table.first_row:
        raise UsageError(f"{table.path} has no rows.")
    header, roles, is_drone = choose_columns(table, given)
    parts = [
        _parsed(
            list(roles), part.read(list(roles.values())), f"{table.path}, ", table.decimal_comma
        )
        for part in table.parts(header)
    ]
    if not parts:
        raise UsageError(f"{table.path} has no rows.")
    points = _assembled(parts)
    if not header and not given.columns and not is_drone and _seems_swapped(points):
        places = [roles[role] + 1 for role in ("frame", "id", "x", "y")]
        as_read, swapped = (" ".join(map(str, p)) for p in (places, places[1::-1] + places[2:]))
        raise UsageError(
            f"{table.path}: the frame and the id seem to be swapped, as each track leaps about. "
            f"Give --columns {swapped}, or if the frame does come first, --columns {as_read}."
        )
    return points._replace(step=_DRONE_STEP if is_drone else None)


def _seems_swapped(points: Points) -> bool:
    """Whether agents take far shorter steps if the ids are frames, and the frames ids."""
    if not all(name.isdecimal() and len(name) < 16 for name in points.agents.names):
        return False
    ids = np.array(list(map(int, points.agents.names)), np.int64)[points.agents.codes]

    def usual_step(agents: Indices, frames: Indices) -> float:
        order = np.lexsort((frames, agents))
        follows = (np.diff(agents[order]) == 0) & (np.diff(frames[order]) > 0)
        steps = np.linalg.norm(np.diff(points.xy[order], axis=0)[follows], axis=1)
        steps = steps[~np.isnan(steps)]
        return float(np.median(steps)) if len(steps) >= _FEWEST_STEPS else np.nan

    return usual_step(ids, points.frames) > 2 * usual_step(points.frames, ids)


def _parsed(roles: Sequence[str], cells: Cells, file: str, decimal_comma: bool) -> dict[str, Any]:
    def require(sound: Any, role: str, problem: str) -> None:
        if not sound.all():
            cell = quoted(texts[role][row := int(sound.argmin())].as_py())
            raise UsageError(f"{file}{cells.place(row)}: {role} is {cell}. {problem}.")

    for row, cause in sorted(cells.broken.items()):
        raise UsageError(f"{file}{cells.place(row)}: {cause}.")
    texts = dict(zip(roles, map(pc.utf8_trim_whitespace, cells.columns), strict=True))
    parsed = dict(texts)
    require(~_matching(texts["id"], "^$"), "id", "Give each point its agent's id")
    for role in (role for role in roles if role not in ("id", "class")):
        column = pc.replace_substring(texts[role], ",", ".") if decimal_comma else texts[role]
        numeric = _matching(column, _NUMBER)
        unknown = _matching(column, _UNKNOWN) if role not in ("frame", "lost") else False
        require(numeric | unknown, role, "Write a number, with a point for decimals")
        values = pc.if_else(numeric, column, "nan").cast(pa.float64()).to_numpy()
        require(~(np.abs(values) > _LARGEST), role, "That is too large")
        parsed[role] = values
    require(parsed["frame"] % 1 == 0, "frame", "Number the frames with whole numbers")
    return parsed


def _matching(column: Any, pattern: str) -> Any:
    found = pc.match_substring_regex(column, pattern, ignore_case=True)
    return found.to_numpy(zero_copy_only=False)


def _assembled(parts: list[dict[str, Any]]) -> Points:
    def numbers(role: str) -> Floats:
        return np.concatenate([part[role] for part in parts])

    def names(role: str) -> Names:
        return _as_names(pa.concat_arrays([part[role] for part in parts]))

    roles, frames = parts[0].keys(), numbers("frame").astype(np.int64)
    axes = [
        numbers(axis) if axis in roles else (numbers(f"{axis}min") + numbers(f"{axis}max")) / 2
        for axis in "xy"
    ]
    xy = np.stack(axes, axis=1)
    if "lost" in roles:
        xy[numbers("lost") != 0] = np.nan
    classes = names("class") if "class" in roles else Names(np.zeros_like(frames), [""])
    return Points(frames, names("id"), xy, classes)


def _as_names(column: Any) -> Names:
    """7.0 is 7: ETH/UCY writes ids as floats."""
    encoded, known = column.dictionary_encode(), dict[str, int]()
    codes = [known.setdefault(_plain(name), len(known)) for name in encoded.dictionary.to_pylist()]
    return Names(np.array(codes, np.int64)[encoded.indices.to_numpy()], list(known))


def _plain(name: str) -> str:
    if re.fullmatch(r"-?\d\.\d+e\+\d\d", name) and float(name).is_integer():
        return f"{float(name):.0f}"
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", name)
