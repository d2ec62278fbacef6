"""One worker's training and validation rows, within a budget of memory."""

import functools
import itertools
import logging
from collections.abc import Iterator
from typing import Literal

import numpy as np

from looseknit.fm.centres import LEAST_SHARE, Moments, choose_centres, moments_of, slices_of
from looseknit.fm.data.cache import Cache
from looseknit.fm.data.row_buffer import RowBuffer
from looseknit.fm.engine import Engine, batches_of
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.rows import Rows, no_rows
from looseknit.fm.threads import in_order

log = logging.getLogger(__name__)

Part = Literal["train", "held"]

_PARTS: tuple[Part, ...] = ("train", "held")
_BLOCK_BYTES = 1 << 19
# The rest of the budget is for orders, scores, and blocks on their way.
_SHARE_IN_MEMORY, _SHARE_OF_A_WINDOW = 0.5, 0.15


class Dataset:
    def __init__(
        self,
        engine: Engine,
        cache: Cache | None = None,
        budget: float = np.inf,
        chooses_centres: bool = False,
    ) -> None:
        """With no cache, all rows stay in memory."""
        self.moments: dict[int, Moments] = {}
        """Of the centred features, after `finish`."""
        self._chooses_centres, self._rows_met, self._has_values = chooses_centres, 0, False
        self._engine, self._cache, self._budget = engine, cache, budget
        self._buffers = {part: self._new_buffer(part) for part in _PARTS}
        self._whole: dict[Part, Rows] = {}
        self._weight_unit = 1.0

    @property
    def on_disk(self) -> bool:
        return bool(self._cache and any(self._cache.blocks.values()))

    def add(self, train: Rows, held: Rows) -> None:
        """Every worker calls it equally often."""
        keyed = self._meet(train := self._engine.deal(train))
        if self.on_disk:
            self._write("train", train)
            self._write("held", held)
            return
        self._buffers["train"].add(keyed)
        self._buffers["held"].add(held)
        in_memory = sum(buffer.nbytes for buffer in self._buffers.values())
        if self._cache and in_memory > _SHARE_IN_MEMORY * self._budget:
            self._spill()

    def meet_cached(self) -> None:
        """In place of `add`, if an earlier run filled the cache. Every worker calls it."""
        for rows in self._engine.team.in_step(self._cached("train"), no_rows()):
            self._meet(rows)

    def finish(self) -> None:
        """Every worker calls it. Rows in memory are centred now, and others as they are read."""
        engine, model = self._engine, self._engine.model
        for part in _PARTS:
            self._whole[part] = no_rows() if self.on_disk else self._buffers.pop(part).finish()
        ids = self._common_ids() if self._chooses_centres else model.centres.ids
        self.moments = moments_of(ids, itertools.chain(*map(self._with_ids, _PARTS)), engine.team)
        if self._chooses_centres:
            model.centres = choose_centres(self.moments)
        for part in _PARTS if model.centres and not self.on_disk else ():
            buffer = self._new_buffer(part)
            for rows in map(model.centres.applied, self._with_ids(part)):
                buffer.add(engine.with_keys(rows) if part == "train" else rows)
            self._whole[part] = buffer.finish()
        self._whole["train"], self._whole["held"] = engine.keep(*map(self._whole.pop, _PARTS))
        self._buffers = {}

    def divide_weights(self, unit: float) -> None:
        """Those of the training rows, after `finish`."""
        self._weight_unit *= unit
        if not self.on_disk:
            self._whole["train"] = _with_weights_over(unit, self._whole["train"])

    def windows(self, part: Part, random: np.random.Generator | None = None) -> Iterator[Rows]:
        """As many rows at a time as fit. From disk, `random` chooses which blocks go together."""
        if not self.on_disk:
            yield self._whole[part]
            return
        window = _SHARE_OF_A_WINDOW * self._budget
        buffer = RowBuffer(self._engine.key, window + _BLOCK_BYTES)
        for rows in self._cached(part, random, keyed=True):
            buffer.add(rows)
            if buffer.nbytes > window:
                yield buffer.finish()
                buffer = RowBuffer(self._engine.key, window + _BLOCK_BYTES)
        if buffer.size:
            yield buffer.finish()

    def sample(self, most: int) -> Iterator[Rows]:
        """Of the training rows, as one window."""
        for rows in itertools.islice(self.windows("train", np.random.default_rng(0)), 1):
            evenly = np.linspace(0, rows.size - 1, most).astype(np.int64)
            yield rows if rows.size <= most else rows.take(evenly)

    def _cached(
        self, part: Part, random: np.random.Generator | None = None, keyed: bool = False
    ) -> Iterator[Rows]:
        cache, engine = self._cache, self._engine
        assert cache
        blocks = cache.blocks[part]

        def read(number: int) -> Rows:
            unit = self._weight_unit if part == "train" else 1
            rows = _with_weights_over(unit, cache.read(part, blocks[number]))
            return engine.with_keys(engine.model.centres.applied(rows)) if keyed else rows

        order = random.permutation(len(blocks)) if random else range(len(blocks))
        return in_order((functools.partial(read, number) for number in order), self._engine.threads)

    def _new_buffer(self, part: Part) -> RowBuffer:
        """Held-out rows keep their ids until every training row has been met."""
        key = self._engine.key if part == "train" else np.uint64
        return RowBuffer(key, _SHARE_OF_A_WINDOW * self._budget)

    def _meet(self, rows: Rows) -> Rows:
        self._rows_met += rows.size
        self._has_values |= bool(len(rows.values))
        return self._engine.meet(rows)

    def _common_ids(self) -> Array:
        """Of the features that enough rows have to be centred, unless every value is 1."""
        team, model = self._engine.team, self._engine.model
        rows, with_values = team.total([self._rows_met, self._has_values])
        own = model.ids_met(LEAST_SHARE * rows).tolist() if with_values else []
        return np.array(sorted(itertools.chain(*team.gather(own))), np.uint64)

    def _with_ids(self, part: Part) -> Iterator[Rows]:
        """A few rows at a time, as they were read, during `finish`."""
        if self.on_disk:
            yield from self._cached(part)
        for rows in slices_of(self._whole[part]):
            yield rows._replace(keys=self._engine.ids_of(rows.keys)) if part == "train" else rows

    def _spill(self) -> None:
        assert self._cache
        log.info("The rows need more than --memory, so they are kept in %s.", self._cache.folder)
        for part in list(self._buffers):
            rows = self._buffers.pop(part).finish()
            size = max(1, rows.size * _BLOCK_BYTES // rows.nbytes)
            for chosen in batches_of(np.arange(rows.size), size):
                block = rows.take(chosen)
                if part == "train":
                    block = block._replace(keys=self._engine.ids_of(block.keys))
                self._write(part, block)

    def _write(self, part: Part, rows: Rows) -> None:
        if self._cache and rows.size:
            self._cache.add(part, rows)


def _with_weights_over(unit: float, rows: Rows) -> Rows:
    if unit == 1:
        return rows
    return rows._replace(weights=(rows.all_weights() / np.float64(unit)).astype(np.float32))
