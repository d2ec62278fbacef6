"""Files as blocks of rows: one worker's part of them, parsed on threads."""

import functools
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from looseknit.errors import UsageError, option
from looseknit.files import chunks
from looseknit.files.paths import is_compressed, size_of
from looseknit.fm.reading import formats, rec
from looseknit.fm.reading.blocks import Block, Job
from looseknit.fm.reading.lines import parse_lines
from looseknit.fm.reading.schema import Schema
from looseknit.fm.settings import ColumnSettings, Format, InputSettings
from looseknit.fm.threads import in_order

log = logging.getLogger(__name__)


def choose_schema(
    files: Sequence[Path], format: Format | None, given: ColumnSettings, binned: bool = True
) -> Schema:
    """By the first file that is not empty."""
    path = next((path for path in files if size_of(path)), files[0])
    found = format or formats.detect(path)
    if found == "libsvm" and not format and given.label and not formats.has_colons(path):
        found = "csv"  # with spaces between its cells
    if found in formats.TABLES:
        from looseknit.fm.reading.column_types import choose_columns
        from looseknit.fm.reading.tables import open_table

        if not (table := open_table(path, found)).first_row:
            raise UsageError(f"{path} has no rows.")
        return Schema(format=found, columns=choose_columns(table, given))
    for name in given.model_dump(exclude_none=True):
        raise UsageError(
            f"{option(name)} is for tables, and {path} is {found}. If it is a table, give --format."
        )
    if found == "libffm":
        log.info("libffm's fields are dropped: a factorization machine has no use for them.")
    if found in ("libsvm", "libffm") and not format:
        formats.require_labels(path)
    weighted = found in ("libsvm", "libffm") and formats.has_weights(path)
    return Schema(format=found, binned=binned and found in formats.CRITEO, weighted=weighted)


@dataclass
class Reader:
    schema: Schema
    settings: InputSettings
    threads: int = 1
    labelled: bool = True
    keep: Sequence[str] = ()
    rank: int = 0
    workers: int = 1
    bad: int = field(default=0, init=False)
    first_bad: str = field(default="", init=False)

    def blocks(self, files: Sequence[Path], first: int = 0) -> Iterator[tuple[int, Block]]:
        """In order, each with the number of its file, from `first`."""
        jobs = (
            lambda number=number, job=job: (number, job())
            for number, path in enumerate(files, first)
            for job in self._own_jobs(path, (self.rank - number) % self.workers, len(files))
        )
        for number, block in in_order(jobs, self.threads):
            if block.bad:
                self._count_bad(block)
            yield number, block

    def _count_bad(self, block: Block) -> None:
        allowed = self.settings.max_bad_rows
        if self.bad + block.bad > allowed:
            last = block.describe(allowed - self.bad)
            raise UsageError(f"{last} {too_many(allowed)}" if allowed else f"{last} {_REMEDY}")
        self.bad, self.first_bad = self.bad + block.bad, self.first_bad or block.describe(0)

    def _own_jobs(self, path: Path, turn: int, files: int) -> Iterator[Job]:
        """Turns go round from file to file, so that small files spread over the workers."""
        if not size_of(path) and not is_compressed(path):
            return iter(())
        format = self._format(path)
        if format not in (*formats.TABLES, "rec") and self.workers > 1 and not is_compressed(path):
            count = math.ceil(size_of(path) / chunks.CHUNK_BYTES)
            ends = (math.ceil(count * share / self.workers) for share in (turn, turn + 1))
            return self._line_jobs(path, format, range(*ends))
        jobs = self._all_jobs(path, format)
        if files % self.workers == 0 or files > 4 * self.workers:
            return jobs if turn == 0 else iter(())
        return itertools.islice(jobs, turn, None, self.workers)

    def _all_jobs(self, path: Path, format: str) -> Iterator[Job]:
        if format == "rec":
            for number, payload in enumerate(rec.read_records(path)):
                yield functools.partial(rec.parse_record, path, number, payload)
        elif columns := self.schema.columns:
            from looseknit.fm.reading.tables import TableRows, open_table

            least = min(2, self.labelled + len({*columns.categorical, *columns.numeric}))
            if (table := open_table(path, format, least)).first_row:
                yield from TableRows(table, columns, self.labelled, self.keep).jobs()
        else:
            yield from self._line_jobs(path, format, None)

    def _line_jobs(self, path: Path, format: str, numbers: range | None) -> Iterator[Job]:
        binned, most_bad = self.schema.binned, self.settings.max_bad_rows
        for chunk in chunks.read_chunks(path, numbers):
            yield functools.partial(parse_lines, chunk, format, binned, most_bad)

    def _format(self, path: Path) -> str:
        given, schema = self.settings.format, self.schema
        format: str = given or formats.detect(path, trained_on=schema.format)
        in_table, in_criteo = format in formats.TABLES, format in formats.CRITEO
        other_ids = in_criteo and not given and schema.format not in (*formats.CRITEO, "rec")
        if in_table != bool(schema.columns) or (schema.binned and not in_criteo) or other_ids:
            raise UsageError(f"{path} is {format}, and the model is for {schema.format}.")
        if in_criteo:
            format = formats.criteo_variant(path) if format == "criteo" else format
            if self.labelled and format == "criteo_test":
                raise UsageError(f"{path} has no labels: Criteo's lines have 40 fields with them.")
        if format in ("libsvm", "libffm") and not given and not schema.weighted:
            formats.require_labels(path)
        return format


_REMEDY = "Mend it, or pass over a few such lines with --max-bad-rows."


def too_many(allowed: int) -> str:
    return f"That makes more bad rows than --max-bad-rows {allowed}."
