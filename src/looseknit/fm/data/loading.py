"""Filling a dataset: from files, setting some rows aside, or from the cache of an earlier run."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

from looseknit.errors import InputLostError, UsageError
from looseknit.fm.data.cache import Cache
from looseknit.fm.data.dataset import Dataset
from looseknit.fm.data.tally import RowTally, is_other
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.mixing import fill_uniform
from looseknit.fm.reading.blocks import Block
from looseknit.fm.reading.reader import Reader, too_many
from looseknit.fm.rows import ALL_ONES, Rows, no_rows
from looseknit.fm.team import Team

log = logging.getLogger(__name__)

_FEWEST_TO_SPLIT = 300
_FEWEST_WITH_A_STRAY = 20
_OPENING_ROWS = 100

Blocks = Iterable[tuple[int, Block]]
"""Each with the number of its file."""


class Split(NamedTuple):
    share: float
    seed: int
    first_held_file: int
    """Files from this one on are the user's validation data."""


@dataclass
class Facts:
    """Of one worker's rows, or of all."""

    train: RowTally = field(default_factory=RowTally)
    held: RowTally = field(default_factory=RowTally)
    digests: dict[int, int] = field(default_factory=dict)
    """By file. They change if a row does, or if it is set aside where it was not."""
    train_digest: int = 0
    bad: int = 0
    first_bad: str = ""
    first_other: str = ""
    """Where the first label is that is not 0, 1 or -1, and what it is."""
    openings: dict[int, tuple[int, int]] = field(default_factory=dict)
    """By file, the position and the digest of its first rows, which appending does not change."""

    @property
    def opening_digests(self) -> set[int]:
        return {digest for _, digest in self.openings.values()}

    @property
    def content(self) -> int:
        """A digest of all rows, whichever were set aside."""
        held = (self.digest - self.train_digest) * pow(3, -1, 2**64)
        return (self.train_digest + held) % 2**64

    @property
    def digest(self) -> int:
        return sum(self.digests.values()) % 2**64

    def note(self, file: int, digest: int) -> None:
        self.digests[file] = (self.digests.get(file, 0) + digest) % 2**64

    def over(self, team: Team) -> "Facts":
        whole = Facts()
        for part in map(_FACTS.validate_python, team.gather(_FACTS.dump_python(self))):
            whole.train, whole.held = whole.train + part.train, whole.held + part.held
            whole.bad, whole.first_bad = whole.bad + part.bad, whole.first_bad or part.first_bad
            whole.first_other = whole.first_other or part.first_other
            whole.train_digest = (whole.train_digest + part.train_digest) % 2**64
            for file, digest in part.digests.items():
                whole.note(file, digest)
            for file, opening in part.openings.items():
                whole.openings[file] = min(opening, whole.openings.get(file, opening))
        return whole


_FACTS = TypeAdapter(Facts)


def fill(dataset: Dataset, blocks: Blocks, split: Split, team: Team) -> Facts:
    """Returns this worker's facts."""
    facts, remaining = Facts(), iter(blocks)
    first, size = [], 0
    while size < _FEWEST_TO_SPLIT and (item := next(remaining, None)):
        first.append(item)
        size += item[1].rows.size
    if team.total(size) < _FEWEST_TO_SPLIT:
        split = split._replace(share=0)
    parts = _parted(itertools.chain(first, remaining), split, facts)
    for train, held in team.in_step(parts, (no_rows(), no_rows())):
        dataset.add(train, held)
    dataset.finish()
    return facts


def fill_or_reuse(
    dataset: Dataset, cache: Cache, reader: Reader, blocks: Blocks, split: Split, team: Team
) -> Facts:
    stored = cache.reopen()
    if all(team.gather(stored is not None)):
        log.info("Using the rows that are cached in %s.", cache.folder)
        try:
            dataset.meet_cached()
        except InputLostError as error:
            raise UsageError(f"{error} Run the command again, and it is made anew.") from None
        dataset.finish()
        return _FACTS.validate_python(stored)
    cache.close()
    facts = fill(dataset, blocks, split, team)
    facts.bad, facts.first_bad = reader.bad, reader.first_bad
    if dataset.on_disk:
        cache.commit(_FACTS.dump_python(facts))
    return facts


def report_bad_rows(bad: int, first: str, allowed: int) -> None:
    if bad > allowed:
        raise UsageError(f"{first} With the other workers' rows: {too_many(allowed)}")
    if bad:
        log.warning("Passed over %s bad row%s. The first: %s", f"{bad:,}", "s" * (bad > 1), first)


def refuse_stray_labels(facts: Facts) -> None:
    """A few among clicks would make the loss squared, or if they were set aside, pass for 1."""
    rows = facts.train + facts.held
    if rows.rows >= _FEWEST_WITH_A_STRAY and 0 < rows.other_labels <= max(rows.rows / 100, 1):
        raise UsageError(
            f"{facts.first_other or 'A label is stray'}, but all except {rows.other_labels:,} of "
            f"{rows.rows:,} labels are 0, 1 or -1. Mend it; or give --loss logistic to count "
            "labels over 0 as positive, or --loss squared if they are amounts."
        )


def usable(rows: Rows) -> Array:
    """Which rows are neither bad nor of no weight."""
    return ~np.isnan(rows.labels) & (rows.weights > 0 if len(rows.weights) else True)


def _parted(blocks: Blocks, split: Split, facts: Facts) -> Iterator[tuple[Rows, Rows]]:
    """A row's lot follows from its place in the input, whichever worker reads it."""
    for file, block in blocks:
        rows, draws = block.rows, np.empty(block.rows.size)
        fill_uniform(np.uint64(split.seed), file, block.position, draws)
        good, aside = usable(rows), (draws < split.share) | (file >= split.first_held_file)
        train, held = (rows.where(good & side) for side in (~aside, aside))
        facts.train, facts.held = facts.train + RowTally.of(train), facts.held + RowTally.of(held)
        if not facts.first_other and facts.train.other_labels + facts.held.other_labels:
            row = int(np.argmax(good & is_other(rows.labels)))
            facts.first_other = f"{block.place(row)}: the label is {rows.labels[row]:g}"
        if file < split.first_held_file and rows.size >= _OPENING_ROWS:
            first = rows.take(np.arange(_OPENING_ROWS))._replace(weights=ALL_ONES)
            facts.openings.setdefault(file, (block.position, first.digest()))
        facts.note(file, (digest := train.digest()) + 3 * held.digest())
        facts.train_digest = (facts.train_digest + digest) % 2**64
        yield train, held
