"""The features that some of a worker's rows have, and those rows numbered to match."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from looseknit.fm.index import Index
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.rounds import copy_and_mark, translate
from looseknit.fm.rows import Rows
from looseknit.fm.sharded.buffers import Buffers
from looseknit.fm.sharded.requests import ask
from looseknit.fm.sharded.team import ClusterTeam


class WorkingSet(NamedTuple):
    rows: Rows
    """Its keys number the features from 0, owner by owner."""
    size: int
    spans: list[slice]
    """For each owner, the numbers of its features."""
    slots: list[Array]
    """For each owner, where it holds them."""
    again: Array
    """The features that the working set before this one had too."""
    before: Array
    """Their numbers there."""
    buffers: Buffers
    """For all that its round needs."""


class Numbering:
    """Keys for the ids in some rows, owner by owner, so that no round has to hash an id."""

    def __init__(self, parts: Sequence[Rows], team: ClusterTeam, owned: Index) -> None:
        """Every worker calls it at once. `keyed` has the rows with keys in place of ids."""
        index = Index()
        self.keyed = [rows._replace(keys=index.add(rows.keys)) for rows in parts]
        size, (requests, places) = index.size - 1, ask(index.ids[1:], team.size)
        del index  # or its memory would add to the peak
        new_keys = np.zeros(1 + size, np.uint32)
        new_keys[1:][np.concatenate(places)] = np.arange(size, dtype=np.uint32)
        for rows in self.keyed:
            translate(rows.keys, new_keys)
        self._slots = np.concatenate(
            team.exchange([owned.find(ids) for ids in team.exchange(requests)])
        )
        self.ids, self._starts = np.concatenate(requests), np.cumsum([0, *map(len, requests)])
        self._numbers, self._marks = new_keys[1:], np.zeros(size, bool)
        """By key: its number in the last working set that had it, and whether the last had it."""

    def working_set(
        self, source: Rows, chosen: Array, entries: int, buffers: Buffers
    ) -> WorkingSet:
        """The chosen rows have at most so many entries."""
        size, marks = len(chosen), np.zeros_like(self._marks)
        labels, weights = buffers.empty(np.float32, 2, size)
        values = buffers.empty(np.float32, entries if len(source.values) else 0)
        rows = Rows(
            labels,
            weights,
            buffers.empty(np.int64, size + 1),
            buffers.empty(np.uint32, entries),
            values,
        )
        rows.starts[0] = 0
        copy_and_mark(source, chosen, rows, marks)
        rows = rows._replace(keys=rows.keys[: rows.starts[-1]], values=values[: rows.starts[-1]])
        keys = np.flatnonzero(marks)
        again = np.flatnonzero(self._marks.take(keys)).astype(np.uint32)
        before = self._numbers.take(keys.take(again))
        self._numbers[keys], self._marks = np.arange(len(keys), dtype=np.uint32), marks
        translate(rows.keys, self._numbers)
        spans = list(
            itertools.starmap(slice, itertools.pairwise(keys.searchsorted(self._starts).tolist()))
        )
        slots = self._slots.take(keys)
        return WorkingSet(
            rows, len(keys), spans, [slots[span] for span in spans], again, before, buffers
        )
