"""Choosing, from a table's first rows, which columns are categorical, and the bins of the rest."""

import logging
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from looseknit.errors import UsageError, option, quoted
from looseknit.files.cells import Table
from looseknit.files.columns import listed, plain, position_of, positions_of, shown
from looseknit.files.header import has_header, names_of
from looseknit.files.spelling import folded
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.reading.cell_kernels import as_numbers
from looseknit.fm.reading.schema import Columns
from looseknit.fm.reading.tables import is_missing
from looseknit.fm.settings import ColumnSettings

log = logging.getLogger(__name__)

_SAMPLED_ROWS = 50_000
_SAMPLED_PARTS = 16
_FEW_VALUES = 32
_MOST_TYPED_VALUES = 1000
_USUAL_LABELS = ("label", "click", "target", "rating", "y")
_NAME_OF_AN_ID = re.compile(r"(^|[\W_]|user|item|movie|product|customer)id$", re.IGNORECASE)
_WRITTEN_FOR_PEOPLE = r"^\s*[-+(\x{2212}]?[$€£]?\s?\d[\d.,'\x{a0}\x{202f} ]*\s?[%€)]?\s*$"


def choose_columns(table: Table, given: ColumnSettings) -> Columns:
    header, names, label = _find_label(table, given.label)
    chosen = {
        role: [names[position_of(name, names, table.path)] for name in listed(value, names)]
        for role, value in given.model_dump(exclude={"label"}).items()
    }
    _require_one_role({"label": [label]} | chosen)
    left_out = {label, "", *chosen["weight"], *chosen["ignore"]}
    features = sorted(name for name in names if name not in left_out)
    if not features:
        raise UsageError(f"{table.path} has no column to learn from. Check its separator.")
    positions = positions_of(features, names, table.path)
    sample = _sample(table, header, positions)
    categorical: list[str] = []
    numeric: dict[str, list[float]] = {}
    for name, position, column in zip(features, positions, sample, strict=True):
        numbers = as_numbers(column, table.decimal_comma)
        as_category, as_number = name in chosen["categorical"], name in chosen["numeric"]
        if not as_category and not as_number:
            written = table.first_row[position] if header else name
            as_category, as_number = _guess(table, written, column, numbers)
        if as_category:
            categorical.append(name)
            _warn_of_two_spellings(name, column)
        numeric |= {name: _edges(numbers[~np.isnan(numbers)])} if as_number else {}
    weight = next(iter(chosen["weight"]), None)
    return Columns(
        names=names,
        header=header,
        label=label,
        weight=weight,
        categorical=categorical,
        numeric=numeric,
    )


def announce(columns: Columns) -> None:
    categorical, numeric = set(columns.categorical), set(columns.numeric)
    roles: dict[str, set[str]] = {
        "Label": {columns.label},
        "Weight": {columns.weight} if columns.weight else set(),
        "Categorical": categorical - numeric,
        "Numeric, in bins": numeric - categorical,
        "Both categorical and numeric": categorical & numeric,
    }
    roles["Ignored"] = set(columns.names).difference(*roles.values())
    for role, members in roles.items():
        names = [shown(name) or "(no name)" for name in columns.names if name in members]
        if names:
            log.info("%s: %s.", role, ", ".join(names))


def _find_label(table: Table, given: str | None) -> tuple[bool, list[str], str]:
    """Whether there is a header, the columns' names, and the label's."""
    usual = [name for name in map(plain, table.first_row) if name in _USUAL_LABELS]
    if given is None and len(usual) != 1:
        raise UsageError(
            f"{table.path}: give --label, the column to predict, by name or by position from 1. "
            f"The first row is {quoted(', '.join(table.first_row))}."
        )
    label = given or usual[0]
    names = names_of(table, header := has_header(table, label))
    return header, names, names[position_of(label, names, table.path)]


def _require_one_role(chosen: dict[str, list[str]]) -> None:
    roles: dict[str, str] = {}
    for role, names in chosen.items():
        for name in names:
            other = roles.setdefault(name, role)
            if other != role and {other, role} != {"categorical", "numeric"}:
                raise UsageError(f"{quoted(name)} is both {option(other)} and {option(role)}.")


def _sample(table: Table, header: bool, positions: list[int]) -> list[Any]:
    parts, size = [[pa.array([], pa.string())] * len(positions)], 0
    for part in table.parts(header):
        cells = part.read(positions)
        parts.append(cells.columns)
        if (size := size + cells.size) >= _SAMPLED_ROWS or len(parts) > _SAMPLED_PARTS:
            break
    return [pa.concat_arrays(pieces)[:_SAMPLED_ROWS] for pieces in zip(*parts, strict=True)]


def _guess(table: Table, name: str, column: Any, numbers: Array) -> tuple[bool, bool]:
    """Whether it is categorical, and whether numeric. Whole numbers may be codes or amounts."""
    given = ~is_missing(column)
    _refuse_formatted(table, name, column.filter(given), numbers[given])
    found = numbers[~np.isnan(numbers)]
    if len(found) <= 0.9 * given.sum():
        return True, False
    if (found != np.round(found)).any():
        return False, True
    distinct = len(np.unique(found))
    if distinct <= _FEW_VALUES or _NAME_OF_AN_ID.search(name) or np.abs(found).max() > 2**53:
        return True, False
    return distinct < len(found) or len(found) < given.sum(), True


def _refuse_formatted(table: Table, name: str, column: Any, numbers: Array) -> None:
    """1,234 or 5% would pass for text, and lose its order."""
    unread = column.filter(np.isnan(numbers))
    amounts = pc.match_substring_regex(unread, _WRITTEN_FOR_PEOPLE)
    addresses = pc.match_substring_regex(unread, r"^[\d\s]+\.\d+\.[\d.]+\s*$")  # or dates
    if len(unread) and pc.all(amounts).as_py() and not pc.any(addresses).as_py():
        raise UsageError(
            f"{table.path}: column {quoted(name)} has {quoted(unread[0].as_py())}. Write plain "
            "numbers with a decimal point, or if it is text, give it as --categorical."
        )


def _warn_of_two_spellings(name: str, column: Any) -> None:
    """Cells are hashed as they are, since ids may differ in no other way."""
    values, seen = pc.unique(pc.utf8_trim_whitespace(column)), dict[str, str]()
    for value in values.to_pylist() if len(values) <= _MOST_TYPED_VALUES else ():
        other = seen.setdefault(key := folded(value), value)
        if other != value and key not in ("true", "false"):
            both = f"{quoted(other)} and {quoted(value)}"
            log.warning("Column %s has %s, which count as two categories.", quoted(name), both)
            return


def _edges(numbers: Array) -> list[float]:
    """Quantiles, moved to halfway between two values, where rounding cannot change a bin."""
    values = np.unique(numbers)
    bins = max(4, round(len(numbers) ** (1 / 3)))
    if len(values) > bins:
        quantiles = np.quantile(numbers, np.arange(1, bins) / bins, method="lower")
        below = np.unique(np.minimum(np.searchsorted(values, quantiles), len(values) - 2))
    else:
        below = np.arange(len(values) - 1)
    return [float(edge) for edge in (values[below] + values[below + 1]) / 2]
