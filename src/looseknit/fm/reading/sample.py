"""Some rows of a table's files, to judge its columns by."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from looseknit.files.cells import Cells
from looseknit.files.paths import size_of
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.reading.cell_kernels import as_ids
from looseknit.fm.reading.features import is_missing
from looseknit.fm.reading.list_columns import holds_lists
from looseknit.fm.reading.lists import MARK
from looseknit.fm.reading.partitions import partitions_of
from looseknit.fm.reading.spreading import SampledTable, spread
from looseknit.fm.reading.tables import NamedTable

_ROWS, _PARTS, _FILES = 50_000, 64, 64
_SEARCHED_ROWS, _SEARCHED_FILES = 500_000, 256
_FEWEST_TO_BE_UNIQUE = 100


class DrawnRows(NamedTuple):
    positions: Array
    """Those of one part of a file differ as the rows' numbers do."""
    columns: list[Any]


class Sample:
    def __init__(
        self,
        first: NamedTable,
        label: str,
        others: Sequence[Path],
        open: Callable[[Path], SampledTable],
    ) -> None:
        self.first, self._label, self._open = first, label, open
        self._paths = [first.table.path, *others]
        self._tables = list(self._opened(_FILES))
        later = (name for table in self._tables for name in table.own if name not in first.own)
        self.own = [*first.own, *dict.fromkeys(later)]
        """The names of the columns inside the files."""
        folders = list(map(partitions_of, self._paths))
        names = dict.fromkeys(name for one in folders for name in one if name not in self.own)
        self.partitions = {name: {one[name] for one in folders if name in one} for name in names}
        """Each one's cells, over all the files."""
        self.names = [*self.own, *self.partitions]

    def rows(self, names: Sequence[str]) -> tuple[DrawnRows, set[str]]:
        """From all over the files, which may be sorted. Every row that is read draws a lot, and
        those with the lowest stay, in their order. The lots are the same on every worker.

        Also returns the columns that had the same cell in every row that was read."""
        random, highest, lots = np.random.default_rng(0), 1.0, np.empty(0)
        pieces = [DrawnRows(np.empty(0, np.int64), [pa.array([], pa.string())] * len(names))]
        values: dict[str, set[str]] = {name: set() for name in names}
        for named, position, cells in self._spread_cells(names):
            own = random.random(cells.size)
            own[list(cells.broken)] = 1
            for name, column in zip(names, cells.columns, strict=True):
                if len(values[name]) < 2 and name in named.names:
                    values[name].update(column.filter(own < 1).unique()[:2].to_pylist())
            rows = np.flatnonzero(own < highest)
            pieces.append(DrawnRows(position + rows, [one.take(rows) for one in cells.columns]))
            if len(lots := np.append(lots, own[rows])) > _ROWS:
                highest = np.partition(lots, _ROWS)[_ROWS]
                pieces, lots = [_chosen(pieces, lots < highest)], lots[lots < highest]
        return _chosen(pieces, lots < highest), {name for name in names if len(values[name]) == 1}

    def unique(self, columns: dict[str, Any]) -> list[str]:
        """Those whose cells hardly ever come again. It reads on, since in a large table even a
        user's id may come only once in the sample."""
        names = [name for name, cells in columns.items() if _is_unique(_hashes(cells), 0.05)]
        found: list[list[Array]] = []
        size, is_whole = 0, len(self._paths) <= _SEARCHED_FILES
        for named in self._opened(_SEARCHED_FILES) if names else ():
            for part in named.table.parts(named.header):
                cells = named.read(part, names)
                found.append(list(map(_hashes, cells.columns)))
                if (size := size + cells.size) > _SEARCHED_ROWS:
                    break
            if size > _SEARCHED_ROWS:
                is_whole = False
                break
        hashes = zip(names, map(np.concatenate, zip(*found, strict=True)), strict=True)
        return [name for name, own in hashes if _is_unique(own, 0.05 if is_whole else 0.002)]

    def _spread_cells(self, names: Sequence[str]) -> Iterator[tuple[NamedTable, int, Cells]]:
        sizes = [size_of(one.table.path) for one in self._tables] if self._paths[1:] else [1]
        for named, size in zip(self._tables, sizes, strict=True):
            most = max(2, math.ceil(_PARTS * size / max(sum(sizes), 1)))
            for part in named.table.spread_parts(named.header, most):
                yield named, part.position, named.read(part, names)

    def _opened(self, most: int) -> Iterator[NamedTable]:
        yield (first := self.first)
        for table in map(self._open, spread(self._paths, most)[1:]):
            if table.first_row:
                yield NamedTable.like(table, first.header, first.own, self._label)


def _chosen(pieces: Sequence[DrawnRows], stays: Array) -> DrawnRows:
    positions, columns = zip(*pieces, strict=True)
    joined = map(_joined, zip(*columns, strict=True))
    return DrawnRows(np.concatenate(positions)[stays], [one.filter(stays) for one in joined])


def _joined(pieces: Sequence[Any]) -> Any:
    """A file that lacks a column of lists has empty ones."""
    if any(map(holds_lists, pieces)):
        pieces = [one if holds_lists(one) else pa.repeat(MARK, len(one)) for one in pieces]
    return pa.concat_arrays(pieces)


def _hashes(column: Any) -> Array:
    return as_ids(column, "")[0][~is_missing(column)]


def _is_unique(hashes: Array, repeats: float) -> bool:
    """One value that comes often, such as "guest", is worth learning."""
    counts = np.unique(hashes, return_counts=True)[1]
    is_rare = len(counts) >= max((1 - repeats) * len(hashes), _FEWEST_TO_BE_UNIQUE)
    return is_rare and bool(counts.max() <= 10)
