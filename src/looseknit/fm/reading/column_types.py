"""Choosing the role of each of a table's columns: afresh, or going on from an earlier run's."""

import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from looseknit.errors import UsageError, option, quoted
from looseknit.files.columns import listed, plain, position_of, shown
from looseknit.files.header import has_header, names_of
from looseknit.fm.reading.partitions import partitions_of
from looseknit.fm.reading.roles import NAME_OF_A_THING, ColumnSample, Role
from looseknit.fm.reading.sample import Sample
from looseknit.fm.reading.schema import Columns
from looseknit.fm.reading.spreading import SampledTable
from looseknit.fm.reading.tables import NamedTable, as_labels, open_table
from looseknit.fm.settings import ColumnSettings

log = logging.getLogger(__name__)

NEVER_REPEATS = "different in nearly every row"

_USUAL_LABELS = ("label", "click", "target", "rating", "y")
_PART_OF_A_DATE = re.compile(r"(^|[\W_])(year|quarter|month|week|day|date|dt|ds)$")

_Told = dict[str, set[str]]
"""The roles that the user gave to each column."""


def choose_columns(
    table: SampledTable,
    given: ColumnSettings,
    others: Sequence[Path] = (),
    open: Callable[[Path], SampledTable] = lambda path: open_table(path, "csv"),
    earlier: Columns | None = None,
    begins_a_stream: bool = False,
) -> Columns:
    """`others` are the table's further files. The features of an `earlier` run stay as they are."""
    if earlier:
        label = earlier.label
        first = NamedTable.like(table, earlier.header, earlier.names, label)
    else:
        first, label = _find_label(table, given.label)
    sample = Sample(first, label, others, open)
    told = _told(given, label, sample, earlier)
    start = earlier or Columns(
        names=[],
        header=first.header,
        label=label,
        weight=next((name for name in told if "weight" in told[name]), None),
        categorical=[],
        numeric={},
        whole_floats=True,
    )
    ignored = _ignored(start) - told.keys() | {name for name in told if "ignore" in told[name]}
    kept = start.only(set(start.features) - ignored)
    settled = {"", label, start.weight, *ignored, *kept.features}
    unsettled = sorted(set(sample.names) - settled)
    roles = _roles(
        sample, label, unsettled, told, given.value_separator, begins_a_stream, bool(earlier)
    )
    columns = _with_roles(kept, roles)
    if not columns.features:
        reasons = [f"{quoted(name)} is {why}." for name, why in columns.left_out.items()]
        remedy = " ".join([*reasons, "To use one, give --categorical."])
        raise UsageError(
            f"{table.path} has no column to learn from. "
            + (remedy if reasons else "Check its separator.")
        )
    present = [name for name in columns.features if name in sample.names]
    new = [name for name in present if earlier and name not in earlier.features]
    if new:
        log.info("New in this run: %s.", ", ".join(map(shown, new)))
    layout = {
        "names": sample.own if first.header else start.names or first.own,
        "partitions": list(sample.partitions),
        "added": [name for name in present if name in new or name not in first.names],
        "ignored": sorted(ignored),
    }
    return columns.model_copy(update=layout)


def announce(columns: Columns) -> None:
    categorical, numeric = set(columns.categorical), set(columns.numeric)
    roles: dict[str, set[str]] = {
        "Label": {columns.label},
        "Weight": {columns.weight} if columns.weight else set(),
        "Categorical": categorical - numeric,
        "Numeric, in bins": numeric - categorical,
        "Both categorical and numeric": categorical & numeric,
    }
    for name, separator in columns.multi_valued.items():
        roles.setdefault(f"Several values, in lists or split at {quoted(separator)}", set()).add(
            name
        )
    for name, time in columns.times.items():
        parts = " and ".join([*time.cycles, *["period"] * bool(time.edges)])
        roles.setdefault(f"Times, by {parts}", set()).add(name)
    for name, why in columns.left_out.items():
        roles.setdefault(f"Left out, as {why}", set()).add(name)
    every = [*columns.names, *columns.partitions]
    roles["Ignored"] = set(every).difference(*roles.values())
    for role, members in roles.items():
        if names := [shown(name) or "(no name)" for name in every if name in members]:
            log.info("%s: %s.", role, ", ".join(names))


def _find_label(table: SampledTable, given: str | None) -> tuple[NamedTable, str]:
    in_folders = partitions_of(table.path)
    usual = [name for name in map(plain, table.first_row) if name in _USUAL_LABELS]
    usual = usual or [name for name in in_folders if name in _USUAL_LABELS]
    if given is None and len(usual) != 1:
        raise UsageError(
            f"{table.path}: give --label, the column to predict, by name or by position from 1. "
            f"The first row is {quoted(', '.join(table.first_row))}."
        )
    label = given or usual[0]
    header = has_header(table, None if plain(label) in in_folders else label)
    named = NamedTable(table, header, names_of(table, header))
    return named, named.names[position_of(label, named.names, table.path)]


def _told(given: ColumnSettings, label: str, sample: Sample, earlier: Columns | None) -> _Told:
    path, names = sample.first.table.path, sample.names
    if earlier:  # a column that has gone may still be named
        before = {*earlier.names, *earlier.partitions, *earlier.ignored}
        names = [*names, *sorted(before.difference(names))]
    if given.value_separator and not given.multi_valued:
        raise UsageError("--value-separator is for the columns of --multi-valued. Name them.")
    told: _Told = {label: {"label"}}
    for role, value in given.model_dump(exclude={"value_separator"}).items():
        for name in (names[position_of(one, names, path)] for one in listed(value, names)):
            for other in told.setdefault(name, set()) - {role}:
                if {other, role} != {"categorical", "numeric"}:
                    raise UsageError(f"{quoted(name)} is both {option(other)} and {option(role)}.")
            told[name].add(role)
            if earlier and not _may_take(earlier, name, role, given.value_separator):
                raise UsageError(
                    "A model that is trained further keeps the roles that its columns had. "
                    f"Leave {quoted(name)} out of {option(role)}."
                )
    return told


def _may_take(earlier: Columns, name: str, role: str, separator: str | None) -> bool:
    if role in ("label", "weight") or name == earlier.weight:
        return role in ("label", "weight") and name == getattr(earlier, role)
    if role == "ignore" or name not in earlier.features:
        return True
    if name in earlier.times:
        return role == "time" or (role == "numeric" and bool(earlier.times[name].edges))
    if name in earlier.multi_valued:
        return role == "multi_valued" and separator in (None, earlier.multi_valued[name])
    return role in ("categorical", "numeric") and name in getattr(earlier, role)


def _ignored(columns: Columns) -> set[str]:
    used = {"", columns.label, columns.weight, *columns.features, *columns.left_out}
    return {*columns.ignored, *(name for name in columns.names if name not in used)}


def _roles(
    sample: Sample,
    label: str,
    names: list[str],
    told: _Told,
    separator: str | None,
    begins_a_stream: bool,
    is_update: bool,
) -> dict[str, Role]:
    table = sample.first.table
    spelt = {plain(name): name for name in table.first_row if sample.first.header}
    drawn, constant = sample.rows([label, *names])
    targets, *cells = drawn.columns
    labels, columns = as_labels(targets, table.decimal_comma), dict(zip(names, cells, strict=True))
    roles: dict[str, Role] = {}
    for name, column in columns.items():
        own = ColumnSample(table, spelt.get(name, name), column, labels, drawn.positions)
        folders = sample.partitions.get(name, set())
        if name in told:
            roles[name] = own.as_told(told[name], separator)
        elif len(folders) == 1:
            roles[name] = Role(left_out="the same in every folder")
        else:
            roles[name] = role = own.guessed(begins_a_stream)
            is_plain = not role.time and not role.left_out
            # One number, or none, does not show whether a column has codes or amounts.
            is_unclear = name in constant and (is_update or not role.has_text)
            if is_plain and is_unclear and not (begins_a_stream or NAME_OF_A_THING.search(name)):
                roles[name] = Role(left_out="the same in every row")
            elif is_plain and _PART_OF_A_DATE.search(name) and any(map(str.isdecimal, folders)):
                roles[name] = Role(left_out="a part of the folders' dates")
    doubtful = {
        name: columns[name]
        for name, role in roles.items()
        if role.categorical and name not in told and not NAME_OF_A_THING.search(name)
        if role.edges is None or not role.has_text
    }
    for name in () if begins_a_stream else sample.unique(doubtful):
        edges = roles[name].edges
        roles[name] = Role(edges=edges) if edges else Role(left_out=NEVER_REPEATS)
    return roles


def _with_roles(columns: Columns, roles: dict[str, Role]) -> Columns:
    named = roles.items()
    update = {
        "categorical": columns.categorical + [name for name, role in named if role.categorical],
        "numeric": columns.numeric | {n: role.edges for n, role in named if role.edges is not None},
        "multi_valued": columns.multi_valued | {n: r.separator for n, r in named if r.separator},
        "times": columns.times | {name: role.time for name, role in named if role.time},
        "kinds": columns.kinds | {n: [] for n, r in named if r.categorical or r.separator},
        "left_out": {name: role.left_out for name, role in named if role.left_out},
    }
    return columns.model_copy(update=update)
