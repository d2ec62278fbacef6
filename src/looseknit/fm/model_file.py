"""`model.safetensors`: the weights that are not zero, in the data's own units."""

import json
import math
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from looseknit.errors import UsageError
from looseknit.files.paths import explained, local_copy
from looseknit.fm.engine import Engine
from looseknit.fm.index import UNKNOWN
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.gradients import Objective
from looseknit.fm.model import Model, Piece, only
from looseknit.fm.team import Team
from looseknit.runs.folder import RunFolder

_PIECE_NUMBERS = 1 << 20
_KINDS = {"ids": "U64", "V_ids": "U64", "w": "F32", "V": "F32", "intercept": "F32"}


class Folded:
    """A model's weights with the objective's offset, all scales and any centres folded in."""

    def __init__(self, model: Model, objective: Objective, team: Team | None = None) -> None:
        """Every worker of the team calls it at once."""
        self._dim, self._parameters, self._scale = model.dim, model.parameters, objective.scale
        own = float(model.parameters.intercept["w"][0])
        self.intercept = objective.offset + objective.scale * own
        self._centres, self._mean_factors = model.centres, np.zeros(model.dim)
        if model.centres:
            self._fold_centres(model, team or Team())
        factored = model.parameters.cells["row"] > 0
        shifted = factored & self._mean_factors.any()
        self.linear = self._by_id((model.parameters.cells["w"] != 0) | shifted)
        self.factored = self._by_id(factored)
        """These two are slots, in order of id."""

    def ids(self, slots: Array) -> Array:
        return self._parameters.ids[slots]

    def w(self, slots: Array) -> Array:
        w = self._centred_w(slots)
        if self._mean_factors.any():
            holders = np.flatnonzero(self._parameters.cells["row"][slots] > 0)
            V = self.V(slots[holders]).astype(np.float64)
            means = self._centres.means_of(self.ids(slots[holders]))
            w[holders] -= V @ self._mean_factors - means * (V * V).sum(axis=1)
        return w

    def V(self, slots: Array) -> Array:
        factors = self._parameters.factors[self._parameters.cells["row"][slots], : self._dim]
        return factors * self._scales(slots, math.sqrt(self._scale))[:, None]

    def pieces(self) -> Iterator[Piece]:
        """As `read_pieces` would give them from the model's file."""
        yield {"intercept": np.array([self.intercept], np.float32)}
        yield {"ids": self.ids(self.linear), "w": self.w(self.linear)}
        yield {"V_ids": self.ids(self.factored), "V": self.V(self.factored)}

    def _fold_centres(self, model: Model, team: Team) -> None:
        """With m the means and s = sum(m_i v_i), the pairs of x - m are those of x, less
        x_i v_i . (s - m_i v_i) for each feature, plus those of m."""
        slots = model.index.find(model.centres.ids)
        means, slots = model.centres.means[slots != UNKNOWN], slots[slots != UNKNOWN]
        holders = model.parameters.cells["row"][slots] > 0
        terms = means[holders, None] * self.V(slots[holders]).astype(np.float64)
        own = means.astype(np.float64) @ self._centred_w(slots) + (terms * terms).sum() / 2
        sums = team.total([own, *terms.sum(axis=0)])
        self._mean_factors = sums[1:]
        self.intercept += float(sums[1:] @ sums[1:] / 2 - sums[0])

    def _centred_w(self, slots: Array) -> Array:
        return self._parameters.cells["w"][slots] * self._scales(slots, self._scale)

    def _scales(self, slots: Array, common: float) -> Array:
        scales = self._parameters.scales
        return (scales[slots] if len(scales) else np.ones(1, np.float32)) * np.float32(common)

    def _by_id(self, chosen: Array) -> Array:
        slots = np.flatnonzero(chosen)
        return slots[np.argsort(self.ids(slots))]


def model_bytes(model: Model, objective: Objective, team: Team) -> Iterator[bytes]:
    """The file, a piece at a time, for the leader. Every worker must run through it.

    The safetensors library can only write tensors that one process holds whole.
    """
    folded = Folded(model, objective, team)
    linear, factored = zip(*team.gather([len(folded.linear), len(folded.factored)]), strict=True)
    n, m = sum(linear), sum(factored)
    yield _header({"ids": [n], "V_ids": [m], "w": [n], "V": [m, model.dim], "intercept": [1]})

    def tensor(read: Callable[[Array], Array], slots: Array, sizes: Any, step: int) -> Any:
        for rank, size in enumerate(sizes):
            for first in range(0, size, step):
                own = read(slots[first : first + step]).tobytes() if rank == team.rank else b""
                yield team.to_leader(rank, own)

    yield from tensor(folded.ids, folded.linear, linear, _PIECE_NUMBERS)
    yield from tensor(folded.ids, folded.factored, factored, _PIECE_NUMBERS)
    yield from tensor(folded.w, folded.linear, linear, _PIECE_NUMBERS // max(model.dim, 1))
    yield from tensor(folded.V, folded.factored, factored, _PIECE_NUMBERS // max(model.dim, 1))
    yield np.float32(folded.intercept).tobytes()


def load_model(folder: RunFolder, engine: Engine) -> None:
    """This worker's features, into the engine's model."""
    pieces = (only(piece, engine.owns) for piece in read_pieces(folder, engine.model.dim))
    engine.model.parameters = engine.model.restored(pieces)


def read_pieces(folder: RunFolder, dim: int) -> Iterator[Piece]:
    """First the intercept, then w, then V. A piece has only some of the tensors."""
    with _opened(folder, dim) as local:
        with safetensors.safe_open(local, "numpy") as file:
            sizes = {name: file.get_slice(name).get_shape()[0] for name in ("w", "V")}
            yield {"intercept": file.get_tensor("intercept")}
        for ids, name, width in (("ids", "w", 1), ("V_ids", "V", max(dim, 1))):
            for first in range(0, sizes[name], step := _PIECE_NUMBERS // width):
                part = slice(first, min(first + step, sizes[name]))
                with safetensors.safe_open(local, "numpy") as file:  # closing frees its pages
                    yield {key: file.get_slice(key)[part] for key in (ids, name)}


@contextmanager
def _opened(folder: RunFolder, dim: int) -> Iterator[Path]:
    path = folder.model
    try:
        with local_copy(path) as local, explained(path, "read"):
            with local.open("rb") as data:
                folder.require_whole(data)
            with safetensors.safe_open(local, "numpy") as file:
                kinds = {name: file.get_slice(name).get_dtype() for name in _KINDS}
                ids, V_ids, w, V, intercept = (file.get_slice(name).get_shape() for name in _KINDS)
            if kinds != _KINDS or len(ids) != 1 or (w, V, intercept) != (ids, [*V_ids, dim], [1]):
                raise safetensors.SafetensorError
            yield local
    except safetensors.SafetensorError:
        raise UsageError(f"{path} is damaged, or is another run's.") from None


def _header(shapes: dict[str, list[int]]) -> bytes:
    entries, end = {}, 0
    for name, kind in _KINDS.items():
        start, end = end, end + math.prod(shapes[name]) * int(kind[1:]) // 8
        entries[name] = {"dtype": kind, "shape": shapes[name], "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text
