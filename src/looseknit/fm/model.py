"""The features that a worker holds, with their weights and the optimizer's state."""

from collections.abc import Callable, Iterator

import numpy as np

from looseknit.fm.centres import LARGE_VALUE, Centres
from looseknit.fm.index import UNKNOWN, Index
from looseknit.fm.kernels.compiling import Array, at, kernel
from looseknit.fm.kernels.lanes import aligned, padded
from looseknit.fm.kernels.updates import CELL, WAITING, Draw, Parameters, give_factors
from looseknit.fm.rows import ALL_ONES

Piece = dict[str, Array]
"""Some features with all that is known of them, as a checkpoint stores them."""

_STATE = ("w", "z", "root")
_NO_IDS = np.empty(0, np.uint64)
_PIECE_BYTES = 16 << 20
_MOST_SEEN = np.iinfo(np.uint32).max


class Model:
    """Features are first `meet`-ed, and can be trained once they are `settle`-d."""

    centres = Centres({})
    """The parameters are for rows that these have been applied to."""

    def __init__(self, dim: int) -> None:
        self.dim, self.width, self.index = dim, padded(dim), Index()
        self.counts = np.zeros(1, np.uint32)
        self.parameters = self.blank()
        self._sightings, self._largest = np.zeros(0, np.uint32), ALL_ONES
        """By slot, since the last `settle`."""

    @property
    def nbytes(self) -> int:
        """Of a checkpoint."""
        return 24 * self.index.size + 8 * (1 + self.dim) * int(self.parameters.used[0])

    @property
    def features_met(self) -> int:
        """Since the last `settle`."""
        return int(np.count_nonzero(self._sightings))

    def ids_met(self, times: float) -> Array:
        """Those met at least so often since the last `settle`."""
        return self.index.ids[np.flatnonzero(self._sightings >= max(times, 1))]

    def blank(self) -> Parameters:
        intercept, cells, used = np.zeros(1, CELL), np.zeros(1, CELL), np.ones(1, np.int32)
        factors = aligned(1, 2 * self.width)
        return Parameters(intercept, cells, factors, used, self.index.ids, ALL_ONES)

    def meet(self, ids: Array, values: Array, times: Array | None = None) -> Array:
        """Count these entries of training rows, each once or `times`. Returns their slots."""
        slots = self.index.add(ids)
        self._sightings = _at_least(self._sightings, self.index.size)
        _count(slots, np.empty(0, np.uint32) if times is None else times, self._sightings)
        large = np.flatnonzero(np.abs(values) > LARGE_VALUE)
        if len(large):
            self._largest = _at_least(self._largest, self.index.size)
            np.maximum.at(self._largest, slots[large], np.abs(values[large]))
        return slots

    def forget_sightings(self) -> None:
        self._sightings, self._largest = np.zeros(0, np.uint32), ALL_ONES

    def settle(self, threshold: int, count: bool = True, scale: bool = True) -> None:
        """Make room for the features met. Those seen over `threshold` times may get factors."""
        known, size = len(self.parameters.cells), self.index.size
        self.counts = _exactly(self.counts, size)
        if count:
            self.counts += np.minimum(_exactly(self._sightings, size), _MOST_SEEN - self.counts)
        scales = self.parameters.scales
        centres, centred = self.centres, self.index.find(self.centres.ids)
        if len(scales) or centres or (scale and self._largest[known:].any()):
            new = np.maximum(_exactly(self._largest, size)[known:], 1) if scale else 1
            scales = _exactly(scales, size, fill=1)
            scales[known:] /= new
            scales[centred] = np.where(centred == UNKNOWN, 1, 1 / centres.spreads)
        self.forget_sightings()
        cells = _exactly(self.parameters.cells, size)
        frequent = (self.counts > threshold) & (self.dim > 0)
        frequent[centred[centres.too_far_for_factors]] = False
        np.copyto(cells["row"], frequent * np.int32(WAITING), where=cells["row"] <= 0)
        self.parameters = _with_room(
            self.parameters._replace(cells=cells, ids=self.index.ids, scales=scales)
        )

    def widen(self, centres: Centres, l1: float) -> None:
        """Take other spreads, before `settle`. The weights change so that predictions do not."""
        cells, slots = self.parameters.cells, self.index.find(centres.ids)
        ratios, self.centres = centres.spreads / self.centres.spreads, centres
        changed = (slots != UNKNOWN) & (ratios != 1)
        slots, ratios = slots[changed], ratios[changed]
        within_l1 = np.clip(cells["z"][slots], -l1, l1)
        cells["z"][slots] = within_l1 + (cells["z"][slots] - within_l1) * ratios
        cells["w"][slots] *= ratios
        rows = cells["row"][slots]
        self.parameters.factors[rows[rows > 0], : self.width] *= ratios[rows > 0, None]

    def give_factors(self, draw: Draw, even_at_zero: bool) -> None:
        cells = self.parameters.cells
        due = (cells["row"] == WAITING) & ((cells["w"] != 0) | even_at_zero)
        give_factors(self.parameters, np.flatnonzero(due), draw)

    def order_factors(self) -> None:
        """By slot, as they are after a checkpoint is read."""
        rows, factors = self.parameters.cells["row"], self.parameters.factors
        holders = np.flatnonzero(rows > 0)
        factors[1 : 1 + len(holders)] = factors[rows[holders]]
        rows[holders] = np.arange(1, 1 + len(holders))

    def snapshot(self) -> Parameters:
        now = self.parameters
        return now._replace(
            intercept=now.intercept.copy(),
            cells=now.cells.copy(),
            factors=now.factors[: now.used[0]].copy(),
            used=now.used.copy(),
        )

    def is_finite(self) -> bool:
        now = self.parameters
        arrays = (now.factors[: now.used[0]], now.cells["w"], now.cells["root"], now.intercept["w"])
        return all(np.isfinite(array.max(initial=0) + array.min(initial=0)) for array in arrays)

    def slices(self) -> Iterator[slice]:
        """Of the slots, few enough at a time to copy. There is always one."""
        size, step = len(self.parameters.cells), _PIECE_BYTES // (32 + 8 * self.dim)
        return (slice(first, min(first + step, size)) for first in range(1, max(size, 2), step))

    def piece(self, parameters: Parameters, slots: slice) -> Piece:
        cells = parameters.cells[slots]
        holders = np.flatnonzero(cells["row"] > 0)
        factors = parameters.factors[cells["row"][holders]]
        piece = {name: np.ascontiguousarray(cells[name]) for name in _STATE}
        if len(parameters.scales):
            piece["scales"] = parameters.scales[slots]
        return piece | {
            "intercept": np.array(parameters.intercept[0].tolist()[:3], np.float32),
            "ids": parameters.ids[slots],
            "counts": self.counts[slots],
            "V_ids": parameters.ids[slots][holders],
            "V": np.ascontiguousarray(factors[:, : self.dim]),
            "V_root": np.ascontiguousarray(factors[:, self.width : self.width + self.dim]),
        }

    def restored(self, pieces: Iterator[Piece]) -> Parameters:
        """The parameters in those pieces, whose features join the model's. What is absent is 0."""
        intercept, cells, factors, used, _, scales = self.blank()
        for piece in pieces:
            for name, value in zip(_STATE, piece.get("intercept", ()), strict=False):
                intercept[name] = value
            slots, holders = (self.index.add(piece.get(key, _NO_IDS)) for key in ("ids", "V_ids"))
            cells, self.counts = (_at_least(a, self.index.size) for a in (cells, self.counts))
            for name in piece.keys() & _STATE:
                cells[name][slots] = piece[name]
            self.counts[slots] = piece.get("counts", 0)
            if "scales" in piece:
                scales = _at_least(scales, self.index.size, fill=1)
                scales[slots] = piece["scales"]
            rows = slice(used[0], used[0] + len(holders))
            if rows.stop > len(factors):
                factors = _moved(factors[: used[0]], 2 * rows.stop)
            cells["row"][holders], used[0] = np.arange(rows.start, rows.stop), rows.stop
            factors[rows, : self.dim] = piece.get("V", 0)
            factors[rows, self.width : self.width + self.dim] = piece.get("V_root", 0)
        size = self.index.size
        scales = _exactly(scales, size, fill=1) if len(scales) else scales
        return Parameters(intercept, _exactly(cells, size), factors, used, self.index.ids, scales)


def only(piece: Piece, wanted: Callable[[Array], Array]) -> Piece:
    """The features whose ids are `wanted`."""
    linear, factored = (wanted(piece.get(key, _NO_IDS)) for key in ("ids", "V_ids"))
    return {
        name: array if name == "intercept" else array[factored if name[0] == "V" else linear]
        for name, array in piece.items()
    }


def _with_room(parameters: Parameters) -> Parameters:
    """For the factors of every feature that is waiting."""
    used = int(parameters.used[0])
    needed = used + int(np.count_nonzero(parameters.cells["row"] == WAITING))
    if needed <= len(parameters.factors):
        return parameters
    return parameters._replace(factors=_moved(parameters.factors[:used], max(needed, 2 * used)))


def _moved(factors: Array, rows: int) -> Array:
    larger = aligned(rows, factors.shape[1])
    larger[: len(factors)] = factors
    return larger


def _at_least(array: Array, size: int, fill: int = 0) -> Array:
    return array if len(array) >= size else _exactly(array, max(size, 2 * len(array)), fill)


def _exactly(array: Array, size: int, fill: int = 0) -> Array:
    if len(array) >= size:
        return array[:size]
    longer = np.full(size, fill, array.dtype) if fill else np.zeros(size, array.dtype)
    longer[: len(array)] = array
    return longer


@kernel
def _count(slots: Array, times: Array, counts: Array) -> None:
    for i in range(len(slots)):
        more = np.int64(times[at(i)]) if len(times) else 1
        counts[slots[i]] = min(np.int64(counts[slots[i]]) + more, _MOST_SEEN)
