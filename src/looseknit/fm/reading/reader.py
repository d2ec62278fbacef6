"""Files as blocks of rows: one worker's part of them, parsed on threads."""

import functools
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from looseknit.errors import UsageError, option, quoted
from looseknit.files import chunks
from looseknit.files.paths import is_compressed, size_of
from looseknit.fm.reading import formats, rec
from looseknit.fm.reading.blocks import Block, Job
from looseknit.fm.reading.fields import numbers_by_field
from looseknit.fm.reading.kinds import add_kinds
from looseknit.fm.reading.lines import parse_lines
from looseknit.fm.reading.partitions import partitions_of
from looseknit.fm.reading.schema import Columns, Schema
from looseknit.fm.reading.spreading import SampledTable
from looseknit.fm.settings import ColumnSettings, Format, InputSettings
from looseknit.fm.threads import in_order

log = logging.getLogger(__name__)


def choose_schema(
    files: Sequence[Path],
    format: Format | None,
    given: ColumnSettings,
    binned: bool = True,
    ffm_ids: str | None = None,
) -> Schema:
    """The format is that of the first file that is not empty."""
    path, *others = _from_first_filled(files)
    found = format or formats.detect(path)
    if found == "libsvm" and not format and given.label and not formats.has_colons(path):
        found = "csv"  # with spaces between its cells
    if found in formats.TABLES:
        return Schema(format=found, columns=_columns(path, others, found, format, given, None))
    _refuse_columns(given, path, found)
    if found in ("libsvm", "libffm") and not format:
        formats.require_labels(path)
    weighted = found in ("libsvm", "libffm") and formats.has_weights(path)
    by_field = found == "libffm" and (
        ffm_ids == "by-field" if ffm_ids else numbers_by_field([path, *others])
    )
    if by_field:
        log.info("Ids are numbered within fields: each pair of a field and an id is a feature.")
    elif found == "libffm":
        log.info("Ids are numbered across the fields, so the fields are dropped.")
    binned = binned and found in formats.CRITEO
    return Schema(format=found, binned=binned, weighted=weighted, by_field=by_field)


def extend_schema(
    earlier: Schema, files: Sequence[Path], format: Format | None, given: ColumnSettings
) -> Schema:
    """For a model that is trained further, with the columns that are new in these files."""
    path, *others = _from_first_filled(files)
    if not earlier.columns:
        _refuse_columns(given, path, earlier.format)
        return earlier
    if (found := format or formats.detect(path, earlier.format)) not in formats.TABLES:
        raise UsageError(f"{path} is {found}, and the model is for {earlier.format}.")
    columns = _columns(path, others, found, format, given, earlier.columns)
    return earlier.model_copy(update={"columns": columns})


def _from_first_filled(files: Sequence[Path]) -> Sequence[Path]:
    return files[next((number for number, path in enumerate(files) if size_of(path)), 0) :]


def _columns(
    path: Path,
    others: Sequence[Path],
    found: Format,
    format: Format | None,
    given: ColumnSettings,
    earlier: Columns | None,
) -> Columns:
    from looseknit.fm.reading.column_types import choose_columns
    from looseknit.fm.reading.tables import open_table

    def open(path: Path) -> SampledTable:
        own = (format or formats.detect(path, found)) if size_of(path) else "csv"
        if own not in formats.TABLES:
            raise UsageError(f"{path} is {own}, and the model is for {found}.")
        return open_table(path, own)

    if not (table := open_table(path, found)).first_row:
        raise UsageError(f"{path} has no rows.")
    return choose_columns(table, given, others, open, earlier)


def _refuse_columns(given: ColumnSettings, path: Path, format: str) -> None:
    for name in given.model_dump(exclude_none=True):
        raise UsageError(
            f"{option(name)} is for tables, and {path} is {format}. "
            "If it is a table, give --format."
        )


@dataclass
class Reader:
    schema: Schema
    settings: InputSettings
    threads: int = 1
    labelled: bool = True
    keep: Sequence[str] = ()
    rank: int = 0
    workers: int = 1
    training: bool = False
    bad: int = field(default=0, init=False)
    first_bad: str = field(default="", init=False)
    kinds: dict[str, int] = field(default_factory=dict, init=False)
    """Those of all the blocks so far."""
    _unknown: set[str] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        own = "by-field" if self.schema.by_field else "global"
        if self.settings.ffm_ids and self.schema.format != "libffm":
            raise UsageError(f"--ffm-ids is for libffm, and the model is for {self.schema.format}.")
        if self.settings.ffm_ids not in (None, own):
            raise UsageError(f"The model keeps the --ffm-ids that it was trained with: {own}.")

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
            add_kinds(self.kinds, block.kinds)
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

            least = min(2, self.labelled + len({*columns.features} - {*columns.partitions}))
            if (table := open_table(path, format, least, columns.whole_floats)).first_row:
                rows = TableRows(table, columns, self.labelled, self.keep, self.training)
                if self.training:
                    self._warn_of_unknown(path, rows.names, columns)
                yield from rows.jobs()
        else:
            yield from self._line_jobs(path, format, None)

    def _warn_of_unknown(self, path: Path, names: list[str], columns: Columns) -> None:
        known = {"", *columns.names, *columns.partitions, *columns.ignored, *self._unknown}
        for name in sorted(set(names) - known - set(partitions_of(path))):
            self._unknown.add(name)
            log.warning("Column %s of %s is not among the model's.", quoted(name), path)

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
        if schema.by_field and format != "libffm":
            raise UsageError(f"{path} is {format}, and the model needs libffm's fields.")
        return "by_field" if schema.by_field else format


_REMEDY = "Mend it, or pass over a few such lines with --max-bad-rows."


def too_many(allowed: int) -> str:
    return f"That makes more bad rows than --max-bad-rows {allowed}."
