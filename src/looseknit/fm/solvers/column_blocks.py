"""Rows turned into columns, in blocks that a row seldom has two features of."""

import itertools
from typing import NamedTuple

import numpy as np

from looseknit.fm.engine import Engine
from looseknit.fm.index import Index
from looseknit.fm.kernels.compiling import Array, at, kernel
from looseknit.fm.recipe import Recipe
from looseknit.fm.rows import Rows

_MOST_BLOCKS = 1 << 14


class ColumnBlock(NamedTuple):
    keys: Array
    starts: Array
    """Column c has the entries from `starts[c]` to `starts[c + 1]`."""
    rows: Array
    values: Array


def cut_into_blocks(rows: Rows, engine: Engine, all_rows: int, recipe: Recipe) -> list[ColumnBlock]:
    """Every worker gets the same blocks, each with the columns that its own rows have."""
    index = Index()
    columns = index.add(rows.keys.astype(np.uint64, copy=False))
    keys: Array = index.ids[1:].astype(rows.keys.dtype)
    sizes = np.bincount(columns, minlength=1)[1:]
    block_of, count = _assign(engine.ids_of(keys), sizes, engine, all_rows, recipe)
    order = np.argsort(block_of, kind="stable")
    starts = np.concatenate([[0], np.cumsum(sizes[order])])
    cursors = np.zeros(index.size, np.int64)
    cursors[1 + order] = starts[:-1]
    entry_rows, values = np.empty(len(columns), np.uint32), np.empty_like(rows.values)
    _transpose(rows._replace(keys=columns), cursors, entry_rows, values)
    ends = np.searchsorted(block_of[order], np.arange(count + 1))
    used = engine.team.total(np.diff(ends)) > 0
    return [
        ColumnBlock(keys[order[first:last]], starts[first : last + 1], entry_rows, values)
        for first, last in itertools.compress(itertools.pairwise(ends), used)
    ]


def _assign(
    ids: Array, sizes: Array, engine: Engine, all_rows: int, recipe: Recipe
) -> tuple[Array, int]:
    """Each id's block, and how many there are. An id's low bits are its group."""
    groups = (ids & np.uint64((1 << recipe.group_bits) - 1)).astype(np.int64)
    entries = engine.team.total(np.bincount(groups, sizes, minlength=1 << recipe.group_bits))
    ratio = min(recipe.block_ratio / all_rows, _MOST_BLOCKS / max(entries.sum(), 1))
    blocks = np.ceil(ratio * entries).astype(np.int64)
    low = np.uint64(0x0F0F0F0F0F0F0F0F)
    swapped = (ids >> np.uint64(recipe.group_bits)).byteswap()
    reversed_nibbles = (swapped & low) << np.uint64(4) | (swapped >> np.uint64(4)) & low
    place = (reversed_nibbles >> np.uint64(11)) * 2.0**-53
    firsts = np.cumsum(blocks) - blocks
    return firsts[groups] + (place * blocks[groups]).astype(np.int64), int(blocks.sum())


@kernel
def _transpose(rows: Rows, cursors: Array, entry_rows: Array, values: Array) -> None:
    for row in range(len(rows.labels)):
        for entry in range(rows.starts[row], rows.starts[row + 1]):
            column = rows.keys[at(entry)]
            place, cursors[column] = at(cursors[column]), cursors[column] + 1
            entry_rows[place] = row
            if len(values):
                values[place] = rows.values[at(entry)]
