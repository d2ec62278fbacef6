"""The features that some of a worker's rows have, and those rows numbered to match."""

from typing import NamedTuple

import numpy as np

from looseknit.fm.index import Index
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.rounds import renumber
from looseknit.fm.rows import ALL_ONES, Rows, room_for

_LAST_PLACE = np.iinfo(np.uint32).max


class WorkingSet(NamedTuple):
    rows: Rows
    """Its keys are positions in `ids`."""
    ids: Array
    earlier: Array
    """Each feature's position in the working set before this one, or a negative number."""


class Numbering:
    """Small keys for the ids in some rows, so that finding a working set needs no hashing."""

    def __init__(self, ids: Array) -> None:
        self.ids, self._places = ids, np.zeros(len(ids), np.uint32)
        self._first = self._free = 1

    @staticmethod
    def of(*parts: Rows) -> tuple["Numbering", list[Rows]]:
        """Also returns the rows, with keys for their ids."""
        index = Index()
        keyed = [rows._replace(keys=index.add(rows.keys)) for rows in parts]
        return Numbering(index.ids), keyed

    def working_set(self, source: Rows, chosen: Array, most_entries: int) -> WorkingSet:
        if self._free + most_entries > _LAST_PLACE:
            self._places[:], self._first, self._free = 0, 1, 1
        rows, room = room_for(len(chosen), most_entries, np.uint32), most_entries + 1
        keys, earlier = np.empty(room, np.uint32), np.empty(room, np.uint32)
        size = renumber(source, chosen, self._places, self._free, rows, keys, earlier)
        before = earlier[:size].astype(np.int64) - self._first
        self._first, self._free = self._free, self._free + size
        entries = rows.starts[-1]
        values = rows.values[:entries] if len(source.values) else ALL_ONES
        rows = rows._replace(keys=rows.keys[:entries], values=values)
        return WorkingSet(rows, self.ids.take(keys[:size]), before)
