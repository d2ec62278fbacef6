"""The features that some of a worker's rows have, and those rows numbered to match."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from looseknit.fm.index import Index
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.working_sets import intersect, mark, translate
from looseknit.fm.rows import Rows
from looseknit.fm.sharded.requests import ask
from looseknit.fm.sharded.team import ClusterTeam

_WORTH_KEEPING = 1024
"""Rows of a working set."""


@dataclass
class LastRound:
    """What a working set that comes again need not find out again."""

    number: int = 0
    """Counted from 1, alike on all workers."""
    requests: list[Array] = field(default_factory=list)
    """The slots that each worker asked this one for."""
    overlap: tuple[Array, Array, Array] | None = None
    """Another set's keys, and what `shared_with` gave for it."""


class WorkingSet(NamedTuple):
    rows: Rows
    chosen: Array
    """Those of `rows` that it is for. Their keys number its features from 0, owner by owner."""
    keys: Array
    """Each feature's key in the `Numbering`. They ascend."""
    spans: list[slice]
    """For each owner, the numbers of its features."""
    slots: list[Array]
    """For each owner, where it holds them."""
    last: LastRound

    def shared_with(self, other: "WorkingSet") -> tuple[Array, Array]:
        """The numbers here and there of the features that both have."""
        if not self.last.overlap or self.last.overlap[0] is not other.keys:
            here, there = np.empty((2, 1 + min(len(self.keys), len(other.keys))), np.uint32)
            count = intersect(self.keys, other.keys, here, there)
            self.last.overlap = other.keys, here[:count].copy(), there[:count].copy()
        return self.last.overlap[1:]


class Numbering:
    """Keys for the ids in some rows, owner by owner, so that no round has to hash an id."""

    def __init__(self, parts: Sequence[Rows], team: ClusterTeam, owned: Index) -> None:
        """Every worker calls it at once. `keyed` has the rows with keys in place of ids."""
        index = Index()
        self.keyed = [rows._replace(keys=index.add(rows.keys)) for rows in parts]
        size, (requests, places) = index.size - 1, ask(index.ids[1:], team.size)
        del index  # or its memory would add to the peak
        self._table = np.zeros(1 + size, np.uint32)
        self._table[1:][np.concatenate(places)] = np.arange(size, dtype=np.uint32)
        for rows in self.keyed:
            translate(rows, np.arange(rows.size), self._table, rows.keys)
        found = [owned.find(ids) for ids in team.exchange(requests)]
        self._slots = np.concatenate(team.exchange(found))
        self.ids, self._starts = np.concatenate(requests), np.cumsum([0, *map(len, requests)])

    def number(self, source: Rows, chosen: Array, out: Array) -> WorkingSet:
        """`out` is in line with the source's keys, and takes the chosen rows' numbers."""
        marks = np.zeros(len(self._slots), bool)
        mark(source, chosen, marks)
        keys = np.flatnonzero(marks)
        self._table[keys] = np.arange(len(keys), dtype=np.uint32)
        translate(source, chosen, self._table, out)
        ends, slots = keys.searchsorted(self._starts).tolist(), self._slots.take(keys)
        spans = list(itertools.starmap(slice, itertools.pairwise(ends)))
        rows, by_owner = source._replace(keys=out), [slots[span] for span in spans]
        return WorkingSet(rows, chosen, keys.astype(np.uint32), spans, by_owner, LastRound())


class WorkingSets:
    """Of one set of rows. Rows that come together again, in any order, keep their numbers."""

    def __init__(self, numbering: Numbering, source: Rows) -> None:
        self._numbering, self.keys = numbering, source.keys
        self.longest_row = int(np.diff(source.starts).max(initial=0))
        self._numbers = np.empty_like(source.keys)
        self._kept: dict[int, WorkingSet] = {}
        """By the first of their rows."""
        self._kept_under = np.full(source.size, -1, np.int64)
        """By row."""

    def find(self, source: Rows, chosen: Array) -> WorkingSet | None:
        """The source may have new labels and weights."""
        under = self._kept_under.take(chosen)
        kept = self._kept.get(under[0]) if len(chosen) else None
        if kept and len(kept.chosen) == len(chosen) and (under == under[0]).all():
            return kept._replace(rows=source._replace(keys=self._numbers), chosen=chosen)
        return None

    def make(self, source: Rows, chosen: Array) -> WorkingSet:
        """Sets in use at once must share no row."""
        under = self._kept_under.take(chosen)
        for first in np.unique(under[under >= 0]).tolist():
            self._kept_under[self._kept.pop(first).chosen] = -1
        own = self._numbering.number(source, chosen, self._numbers)
        if len(chosen) >= _WORTH_KEEPING:
            self._kept[int(chosen[0])] = own._replace(chosen=chosen.copy())
            self._kept_under[chosen] = chosen[0]
        return own
