"""Columns of text as features: one for each category, each value of a list, and each bin."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from looseknit.errors import quoted
from looseknit.files.header import MISSING
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.reading.cell_kernels import as_ids, as_numbers, as_seconds, ids_of_levels
from looseknit.fm.reading.list_columns import holds_lists, split
from looseknit.fm.reading.lists import MARK
from looseknit.fm.reading.schema import Columns
from looseknit.fm.reading.times import A_TIME, TimeFeatures

Faults = dict[int, str]
"""What is wrong with each bad row."""


class Features:
    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._bins = {
            name: ids_of_levels(f"{name}#", len(edges) + 1)
            for name, edges in columns.numeric.items()
        }
        self._times = {name: TimeFeatures(name, how) for name, how in columns.times.items()}

    def entries(
        self, named: Mapping[str, Any], size: int, faults: Faults, decimal_comma: bool = False
    ) -> tuple[Array, Array]:
        """The rows' starts and ids. It adds to `faults`, and a bad row has no ids."""
        columns = self._columns
        for name in columns.features:
            if name not in columns.multi_valued and holds_lists(named[name]):
                note(faults, np.ones(size, bool), named[name], name, "one value, as in training")
        single = [as_ids(named[name], name) for name in columns.categorical]
        single += [self._binned(name, named[name], faults, decimal_comma) for name in self._bins]
        single += [pair for name in self._times for pair in self._timed(name, named[name], faults)]
        single = single or [(np.zeros(size, np.uint64), np.zeros(size, bool))]
        ids, filled = (np.stack(arrays, axis=1) for arrays in zip(*single, strict=True))
        good = np.ones(size, bool)
        good[list(faults)] = filled[list(faults)] = False
        keys, counts = ids[filled], filled.sum(axis=1)
        for name, separator in columns.multi_valued.items():
            values, rows = split(named[name], separator)
            ids, filled = as_ids(values, name)
            filled &= good[rows]
            keys = np.insert(keys, np.cumsum(counts)[rows[filled]], ids[filled])
            counts += np.bincount(rows[filled], minlength=size)
        return np.append(0, np.cumsum(counts)).astype(np.int64), keys

    def _binned(self, name: str, column: Any, faults: Faults, comma: bool) -> tuple[Array, Array]:
        numbers = as_numbers(column, comma)
        absent = np.isnan(numbers)
        if absent.any() and name not in self._columns.categorical:
            wanted = "a number. If the column is text, give it as --categorical"
            note(faults, absent & ~is_missing(column), column, name, wanted)
        bins = np.searchsorted(self._columns.numeric[name], numbers, side="right")
        return self._bins[name][bins], ~absent

    def _timed(self, name: str, column: Any, faults: Faults) -> list[tuple[Array, Array]]:
        seconds = as_seconds(column, self._times[name].digits)
        if (absent := np.isnan(seconds)).any():
            note(faults, absent & ~is_missing(column), column, name, A_TIME)
        return [(ids, ~absent) for ids in self._times[name].ids(np.nan_to_num(seconds))]


def note(faults: Faults, bad: Array, column: Any, name: str, wanted: str) -> None:
    for row in np.flatnonzero(bad).tolist():
        cell = column[row].as_py()
        cell = f"[{cell[1:].replace(MARK, ', ')}]" if cell.startswith(MARK) else cell
        faults.setdefault(row, f"{quoted(cell)} in column {quoted(name)} is not {wanted}")


def is_missing(column: Any) -> Array:
    return is_among(column, MISSING)


def is_among(column: Any, words: Sequence[str]) -> Array:
    found = pc.is_in(pc.ascii_lower(pc.ascii_trim_whitespace(column)), pa.array(words))
    return found.to_numpy(zero_copy_only=False)
