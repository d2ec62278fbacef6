"""One worker's training and validation rows, within a budget of memory."""

import functools
import itertools
import logging
from collections.abc import Iterator
from typing import Literal

import numpy as np

from looseknit.fm.centres import slices_of
from looseknit.fm.data.cache import Cache
from looseknit.fm.data.pile import Pile
from looseknit.fm.engine import Engine, batches_of
from looseknit.fm.index import UNKNOWN
from looseknit.fm.rows import Rows, no_rows
from looseknit.fm.threads import in_order

log = logging.getLogger(__name__)

Part = Literal["train", "held"]

_NO_FEATURE = 0x9E3779B97F4A7C15
_BLOCK_BYTES = 1 << 19
# The rest of the budget is for orders, scores, and blocks on their way.
_SHARE_IN_MEMORY, _SHARE_OF_A_WINDOW = 0.5, 0.15


class Dataset:
    def __init__(self, engine: Engine, cache: Cache | None = None, budget: float = np.inf) -> None:
        """With no cache, all rows stay in memory."""
        self._engine, self._cache, self._budget = engine, cache, budget
        # Held-out rows keep their ids until every training row has been met.
        keys: dict[Part, type] = {"train": engine.key, "held": np.uint64}
        self._piles = {part: Pile(key, _SHARE_OF_A_WINDOW * budget) for part, key in keys.items()}
        self._whole: dict[Part, Rows] = {}
        self._weight_unit = 1.0

    @property
    def on_disk(self) -> bool:
        return bool(self._cache and any(self._cache.blocks.values()))

    def add(self, train: Rows, held: Rows) -> None:
        """Every worker calls it equally often."""
        train, held = map(self._engine.model.centres.completed, (self._engine.deal(train), held))
        keyed = self._engine.meet(train)
        if self.on_disk:
            self._write("train", train)
            self._write("held", held)
            return
        self._piles["train"].add(keyed)
        self._piles["held"].add(held)
        in_memory = sum(pile.nbytes for pile in self._piles.values())
        if self._cache and in_memory > _SHARE_IN_MEMORY * self._budget:
            self._spill()

    def finish(self) -> None:
        """Every worker calls it."""
        parts = [no_rows()] * 2 if self.on_disk else [p.finish() for p in self._piles.values()]
        self._whole["train"], self._whole["held"] = self._engine.keep(*parts)
        self._piles = {}

    def divide_weights(self, unit: float) -> None:
        """Those of the training rows, after `finish`."""
        self._weight_unit *= unit
        if not self.on_disk:
            self._whole["train"] = _with_weights_over(unit, self._whole["train"])

    def uncentred(self) -> Iterator[Rows]:
        """All rows, a few at a time and with ids, between `finish` and `centre`."""
        for part in ("train", "held"):
            if self.on_disk:
                yield from self.cached(part)
            else:
                yield from map(self._with_ids, slices_of(self._whole[part]))

    def centre(self) -> None:
        """Once, after `finish`. Rows from disk are centred as they are read."""
        if (centres := self._engine.model.centres) and not self.on_disk:
            for rows in self.uncentred():
                centres.subtract(rows)

    def windows(self, part: Part, random: np.random.Generator | None = None) -> Iterator[Rows]:
        """As many rows at a time as fit. From disk, `random` chooses which blocks go together."""
        if not self.on_disk:
            yield self._whole[part]
            return
        window = _SHARE_OF_A_WINDOW * self._budget
        pile = Pile(self._engine.key, window + _BLOCK_BYTES)
        for rows in self.cached(part, random, keyed=True):
            pile.add(rows)
            if pile.nbytes > window:
                yield pile.finish()
                pile = Pile(self._engine.key, window + _BLOCK_BYTES)
        if pile.size:
            yield pile.finish()

    def sample(self, most: int) -> Iterator[Rows]:
        """Of the training rows, as one window."""
        for rows in itertools.islice(self.windows("train", np.random.default_rng(0)), 1):
            evenly = np.linspace(0, rows.size - 1, most).astype(np.int64)
            yield rows if rows.size <= most else rows.take(evenly)

    def cached(
        self, part: Part, random: np.random.Generator | None = None, keyed: bool = False
    ) -> Iterator[Rows]:
        cache = self._cache
        assert cache
        blocks = cache.blocks[part]

        def read(number: int) -> Rows:
            unit = self._weight_unit if part == "train" else 1
            rows = _with_weights_over(unit, cache.read(part, blocks[number]))
            centres = self._engine.model.centres
            return (
                self._engine.with_keys(centres.applied(rows)) if keyed else centres.completed(rows)
            )

        order = random.permutation(len(blocks)) if random else range(len(blocks))
        return in_order((functools.partial(read, number) for number in order), self._engine.threads)

    def _with_ids(self, rows: Rows) -> Rows:
        """It shares their values."""
        ids = self._engine.ids_of(rows.keys)
        if self._engine.key == np.uint32:  # the slot of unknown features must not pass for id 0
            ids[rows.keys == UNKNOWN] = _NO_FEATURE
        return rows._replace(keys=ids)

    def _spill(self) -> None:
        assert self._cache
        log.info("The rows need more than --memory, so they are kept in %s.", self._cache.folder)
        for part in list(self._piles):
            rows = self._piles.pop(part).finish()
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
    weights = rows.weights if len(rows.weights) else np.ones(rows.size, np.float32)
    return rows._replace(weights=(weights / np.float64(unit)).astype(np.float32))
