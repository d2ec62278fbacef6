"""A run's input files, and loading this worker's part of them."""

import functools
import hashlib
import itertools
import shutil
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from looseknit.errors import UsageError
from looseknit.files.paths import reading, size_of, stamp
from looseknit.files.remote import is_remote, is_url
from looseknit.files.splits import data_files, files_to_score, find_parts, require_unseen
from looseknit.fm.command import Command, Spec
from looseknit.fm.data.cache import Cache
from looseknit.fm.data.dataset import Dataset
from looseknit.fm.data.loading import (
    Facts,
    Split,
    fill_or_reuse,
    refuse_stray_labels,
    report_bad_rows,
)
from looseknit.fm.engine import Engine
from looseknit.fm.reading.kinds import FoundKinds, with_kinds
from looseknit.fm.reading.reader import Reader, choose_schema, extend_schema
from looseknit.fm.reading.schema import Schema
from looseknit.fm.recipe import DEFAULT_VAL_SHARE
from looseknit.runs.folder import RunFolder

_MOST_BYTES_ASIDE = 256 << 20
_COMPARED_BYTES = 1 << 16


@dataclass(frozen=True)
class Sources:
    command: Command
    files: list[Path]
    """Those to train on, then those to validate on."""
    split: Split
    schema: Schema
    engine: Engine
    is_first_training: bool

    @staticmethod
    def find(
        command: Command, directory: Path, spec: Spec | None, engine: Engine, resumed: bool = False
    ) -> "Sources":
        """`spec` is this run's own if it is `resumed`, and otherwise that of the run before."""
        train, val = _files_of(command, directory)
        if engine.team.size > 1:
            _require_same_on_all(train, val, engine)
        format, given = command.input.format, command.columns
        if spec:
            schema = spec.input if resumed else extend_schema(spec.input, train, format, given)
        else:
            binned = command.difacto is None
            schema = choose_schema(train, format, given, binned, command.input.ffm_ids)
        if schema.columns:
            from looseknit.fm.reading.column_types import announce

            announce(schema.columns)
        share = 0.0 if val else command.learning.val_share
        if share is None:
            share = min(DEFAULT_VAL_SHARE, _MOST_BYTES_ASIDE / max(sum(map(size_of, train)), 1))
        split = Split(share, command.learning.seed, first_held_file=len(train))
        return Sources(command, [*train, *val], split, schema, engine, is_first_training=not spec)

    @contextmanager
    def loaded(self, folder: Path, budget: int) -> Iterator[tuple[Dataset, Facts, Schema]]:
        """The facts, and the schema's kinds of cells, are of all workers' rows. `folder` takes
        those that exceed the budget."""
        engine, team, settings = self.engine, self.engine.team, self.command.input
        learning = self.command.learning
        may_centre = self.command.difacto is None and learning.allows_centring
        stamps = [stamp(path) for path in self.files]
        how = self.schema.model_dump(exclude={"columns": {"kinds", "integer_lengths"}})
        source = [stamps, self.split, how, settings.model_dump(), budget]
        source.append(engine.deals_rows)
        with closing(Cache(folder, source)) as cache:
            data = Dataset(engine, cache, budget, self.is_first_training and may_centre)
            reader = Reader(
                self.schema,
                settings,
                engine.threads,
                rank=team.rank,
                workers=team.size,
                training=True,
            )
            cache.kinds = reader.kinds  # whichever gives the rows fills them
            held = self.split.first_held_file  # each part is shared out by itself
            parts = reader.blocks(self.files[:held]), reader.blocks(self.files[held:], held)
            blocks = itertools.chain(*parts)
            facts = fill_or_reuse(data, cache, reader, blocks, self.split, team).over(team)
            report_bad_rows(facts.bad, facts.first_bad, settings.max_bad_rows)
            if not facts.train.rows or (self.files[held:] and not facts.held.rows):
                names = map(str, self.files[held:]) if facts.train.rows else self.command.data
                raise UsageError(f"There are no rows in {', '.join(names)}.")
            if not facts.train.entries:
                raise UsageError(f"No row of {', '.join(self.command.data)} has a feature.")
            if self.is_first_training and not learning.loss:
                refuse_stray_labels(facts)
            yield data, facts, self._with_kinds(reader.kinds)

    def _with_kinds(self, own: FoundKinds) -> Schema:
        if not (columns := self.schema.columns):
            return self.schema
        for found in self.engine.team.gather(own):
            columns = with_kinds(columns, found)
        return self.schema.model_copy(update={"columns": columns})


def _require_same_on_all(train: list[Path], val: list[Path], engine: Engine) -> None:
    """By their sizes and beginnings: each worker reads only its own blocks of the rest."""
    if len(set(engine.team.gather(f"{len(train)} {len(val)}"))) > 1:
        raise UsageError("The workers see different input files. Every host needs them all.")
    files = [*train, *val]
    for path, *marks in zip(files, *engine.team.gather(list(map(_mark, files))), strict=True):
        if len(set(marks)) > 1:
            raise UsageError(f"{path} differs between the workers. Give every host the same file.")


def _mark(path: Path) -> str:
    if is_remote(path) or not path.is_file():
        return ""
    with reading(path) as file:
        return f"{size_of(path)} {zlib.crc32(file.read(_COMPARED_BYTES))}"


def _files_of(command: Command, directory: Path) -> tuple[list[Path], list[Path]]:
    """Those to train on and to validate on. Validation picks the epoch, so it takes no test file
    unless it is told to."""
    find = functools.partial(data_files, directory=directory)
    train = (parts := find_parts(command.data, find, directory)).to_train()
    if command.val:
        val = files_to_score(command.val, True, find, directory)
    else:
        val = parts.validation if command.learning.val_share is None else []
    require_unseen(train, val)
    path, times = Counter(file.resolve() for file in train).most_common(1)[0]
    if times > 1:
        raise UsageError(
            f"{path} is named twice, so rows that are trained on could be validated on. "
            "Name it once."
        )
    return train, val


@contextmanager
def cache_folder(given: str | None, run: RunFolder, sources: Sources) -> Iterator[Path]:
    """In `given`, it stays. In the run's folder, it stays until there is nothing to resume."""
    team = sources.engine.team
    own = f"worker{team.rank}-of-{team.size}"
    if given is not None:
        if is_url(given):
            raise UsageError(f"--cache is {given}. Name a folder on this machine.")
        paths = repr([str(path if is_remote(path) else path.resolve()) for path in sources.files])
        name = hashlib.sha256(f"{paths}{sources.split}".encode()).hexdigest()[:16]
        yield Path(given, f"{name}-{own}")
    elif is_remote(run.path):
        with tempfile.TemporaryDirectory(prefix="looseknit-") as folder:
            yield Path(folder, own)
    else:
        try:
            yield run.path / ".cache" / own
        finally:
            if run.model.exists() or not run.config.exists():
                shutil.rmtree(run.path / ".cache", ignore_errors=True)
