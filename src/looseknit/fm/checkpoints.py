"""Checkpoints in pieces, so that no worker holds more than its own features and one piece.

A checkpoint counts once its manifest is written, which needs no rename.
"""

import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

import safetensors.numpy
from pydantic import BaseModel, ValidationError

from looseknit.errors import LooseknitError, UsageError
from looseknit.files.paths import explained, read_whole, remove_folder, replacing
from looseknit.fm.centres import Centre, Centres
from looseknit.fm.data.loading import Facts
from looseknit.fm.engine import Engine
from looseknit.fm.fit import FitHistory
from looseknit.fm.kernels.updates import Parameters
from looseknit.fm.lineage import Lineage
from looseknit.fm.model import Piece, only
from looseknit.runs.checkpoints import Checkpoints, DamagedError, Name, reading_checkpoint

FORMAT_VERSION = 2
_MANIFEST = "manifest.json"

Kind = Literal["model", "best", "anchor", "solver"]


class UnsavedError(LooseknitError):
    pass


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    run: str = ""
    """The id of its folder."""
    lineage: Lineage
    history: FitHistory
    facts: Facts
    centres: dict[int, Centre] = {}
    files: list[dict[Kind, list[str]]]
    """For each worker. A name ends in the file's CRC-32."""


class Saved:
    """One checkpoint, read by the workers of today, however many wrote it."""

    def __init__(self, folder: Path, engine: Engine) -> None:
        self._folder, self._engine, self._team = folder, engine, engine.team
        self.name = folder.name
        with reading_checkpoint(folder / _MANIFEST):
            text = read_whole(folder / _MANIFEST)
        try:
            written = json.loads(text)
            if written["format_version"] > FORMAT_VERSION:
                raise UsageError(f"{folder} is from a later looseknit. Upgrade to read it.")
            self.manifest = Manifest.model_validate(written)
        except (json.JSONDecodeError, UnicodeDecodeError, ValidationError, KeyError, TypeError):
            raise DamagedError(f"{folder / _MANIFEST} is damaged.") from None
        if self.manifest.format_version == 1:
            self.manifest.lineage = replace(self.manifest.lineage, rows=self.manifest.facts.train)
        self._same_team = len(self.manifest.files) == self._team.size

    def has(self, kind: Kind) -> bool:
        return kind in self.manifest.files[0]

    def parameters(self, kind: Kind) -> Parameters:
        self._engine.model.centres = Centres(self.manifest.centres)
        writers = [self.manifest.files[self._team.rank]] if self._same_team else self.manifest.files
        pieces = (self._read(name) for files in writers for name in files[kind])
        return self._engine.model.restored(only(piece, self._engine.owns) for piece in pieces)

    def parameters_if_any(self, kind: Kind) -> Parameters | None:
        return self.parameters(kind) if self.has(kind) else None

    def solver_state(self) -> Piece | None:
        if not self._same_team or not self.has("solver"):
            return None
        names = self.manifest.files[self._team.rank]["solver"]
        return {key: array for name in names for key, array in self._read(name).items()}

    def _read(self, name: str) -> Piece:
        path = self._folder / Path(name).name
        with reading_checkpoint(path):
            data = read_whole(path)
        if not name.endswith(_ending(data)):
            raise DamagedError(f"{path} is damaged.")
        return safetensors.numpy.load(data)


class Shelf:
    """The checkpoints of a run, which every worker must see."""

    def __init__(self, path: Path, engine: Engine, run: str = "") -> None:
        self._run = run
        self._path, self._engine, self._team = path, engine, engine.team
        self._last: Name | None = None

    def newest_first(self) -> list[Path]:
        names = [str(name) for name in self._complete()[::-1]] if self._team.rank == 0 else None
        return [self._path / name for name in self._team.gather(names)[0]]

    def save(
        self,
        history: FitHistory,
        lineage: Lineage,
        facts: Facts,
        solver: Piece,
        best: Parameters | None = None,
        anchor: Parameters | None = None,
    ) -> None:
        """Every worker calls it at once. If any cannot write, all raise `UnsavedError`."""
        model, name = self._engine.model, self._next(history.epoch)
        contents: dict[Kind, Iterable[Piece]] = {"model": self._pieces(model.parameters)}
        if best is not None and best is not model.parameters:
            contents["best"] = self._pieces(best)
        if anchor is not None:
            contents["anchor"] = self._pieces(anchor)
        if best is not model.parameters:  # or the solver's state is that of a later model
            contents["solver"] = ({key: array} for key, array in solver.items())
        with self._together(name):
            own = {kind: list(self._write(name, kind, part)) for kind, part in contents.items()}
        manifest = Manifest(
            run=self._run,
            lineage=lineage,
            history=history,
            facts=facts,
            centres=model.centres.by_id,
            files=self._team.gather(own),
        )
        with self._together(name):
            if self._team.rank == 0:
                with replacing(self._path / str(name) / _MANIFEST) as draft:
                    draft.write_text(manifest.model_dump_json(indent=1), encoding="utf-8")

    def prune(self, kept: int) -> None:
        """A later call makes up for one that fails."""
        with suppress(UsageError), explained(self._path, "pruned"):
            if self._team.rank == 0 and (keep := self._complete()[-kept:]):
                for name, folder in Checkpoints(self._path).folders().items():
                    if name not in keep and name < keep[-1]:
                        (folder / _MANIFEST).unlink(missing_ok=True)
                        remove_folder(folder)

    @contextmanager
    def _together(self, name: Name) -> Iterator[None]:
        fault = ""
        try:
            yield
        except UsageError as error:
            fault = str(error)
        if fault := next(filter(None, self._team.gather(fault)), ""):
            with suppress(UsageError):  # it may be what fills the disk
                remove_folder(self._path / str(name))
            raise UnsavedError(f"No checkpoint was saved, and the earlier ones are kept. {fault}")

    def _pieces(self, parameters: Parameters) -> Iterator[Piece]:
        model = self._engine.model
        return (model.piece(parameters, slots) for slots in model.slices())

    def _write(self, name: Name, kind: Kind, pieces: Iterable[Piece]) -> Iterator[str]:
        for number, piece in enumerate(pieces):
            data = safetensors.numpy.save(piece)
            file = f"worker{self._team.rank}-{kind}-{number:04}{_ending(data)}"
            with replacing(self._path / str(name) / file) as draft:
                draft.write_bytes(data)
            yield file

    def _next(self, epoch: int) -> Name:
        if self._last is None:
            taken = Checkpoints(self._path).folders() if self._team.rank == 0 else ()
            latest = self._team.gather(max((name.generation for name in taken), default=0))[0]
            self._last = Name(latest + 1, epoch, 0)
        else:
            number = self._last.number + 1 if epoch == self._last.epoch else 0
            self._last = Name(self._last.generation, epoch, number)
        return self._last

    def _complete(self) -> list[Name]:
        folders = Checkpoints(self._path).folders()
        return sorted(name for name, folder in folders.items() if (folder / _MANIFEST).exists())


def _ending(data: bytes) -> str:
    return f".{zlib.crc32(data):08x}.safetensors"
