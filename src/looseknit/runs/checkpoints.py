"""Checkpoints on disk: a folder each, with a checksummed file for each worker that wrote here."""

import contextlib
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from looseknit.errors import DiskFullError, LooseknitError, UsageError
from looseknit.files.paths import explained, reading, remove_folder, replacing
from looseknit.files.remote import is_remote
from looseknit.files.spool import spooling

KEPT = 3
_BLOCK = 1 << 20
_FOLDER = re.compile(r"run(\d+)-epoch(\d+)-(\d+)")
_FILE = re.compile(r"worker(\d+)(?:-of-(\d+))?\.([0-9a-f]{8})\.safetensors")


class DamagedError(LooseknitError):
    """A checkpoint's file is not what was written."""


class Name(NamedTuple):
    """Later checkpoints sort higher."""

    generation: int
    """Rises each time that the job starts."""
    epoch: int
    """How many were complete."""
    number: int
    """0 at an epoch's start."""

    def __str__(self) -> str:
        return f"run{self.generation:03}-epoch{self.epoch:04}-{self.number:04}"


class Shard(NamedTuple):
    """One worker's file, which is enough to go on from."""

    rank: int
    workers: int
    """How many were to save together; 0 for one that saved by itself as it left."""
    checksum: str

    def __str__(self) -> str:
        together = f"-of-{self.workers}" if self.workers else ""
        return f"worker{self.rank}{together}.{self.checksum}.safetensors"


@dataclass(frozen=True)
class Draft:
    """A whole shard on this machine, which is no checkpoint until it is published."""

    local: Path
    file: Path

    def publish(self) -> None:
        """It waits for the disk, or for the store."""
        try:
            with replacing(self.file) as place:
                shutil.move(self.local, place)
        finally:
            self.local.unlink(missing_ok=True)


@dataclass(frozen=True)
class Checkpoints:
    path: Path

    def folders(self) -> dict[Name, Path]:
        matches = ((_FOLDER.fullmatch(path.name), path) for path in _children(self.path))
        return {Name(*map(int, match.groups())): path for match, path in matches if match}

    def shards(self) -> list[tuple[Name, Shard]]:
        return [
            (name, Shard(int(match[1]), int(match[2] or 0), match[3]))
            for name, folder in self.folders().items()
            for file in _children(folder)
            if (match := _FILE.fullmatch(file.name))
        ]

    def file(self, name: Name, shard: Shard) -> Path:
        return self.path / str(name) / str(shard)

    def draft(
        self,
        name: Name,
        rank: int,
        workers: int,
        blocks: Callable[[], Iterable[bytes | memoryview]],
        confirmed: Name | None = None,
    ) -> Draft:
        """On a full disk the oldest checkpoints make room, but never the last."""
        for kept in () if is_remote(self.path) else range(KEPT - 1, 0, -1):
            with contextlib.suppress(DiskFullError):
                return self._draft(name, rank, workers, blocks())
            self.prune(confirmed, kept, before=name)
        return self._draft(name, rank, workers, blocks())

    def remove_drafts(self) -> None:
        """Those of workers that were killed. None may be writing."""
        with contextlib.suppress(UsageError, OSError):
            for file in (file for folder in self.folders().values() for file in _children(folder)):
                if file.name.startswith(".") and file.name.endswith(".part"):
                    file.unlink()

    def _draft(
        self, name: Name, rank: int, workers: int, blocks: Iterable[bytes | memoryview]
    ) -> Draft:
        """Take in every block, as fast as this machine's file system does."""
        folder = Path(tempfile.gettempdir()) if is_remote(self.path) else self.path / str(name)
        local = folder / f".worker{rank}.{os.urandom(8).hex()}.part"
        with explained(folder, "written"), contextlib.ExitStack() as on_failure:
            folder.mkdir(parents=True, exist_ok=True)
            with local.open("xb") as file:
                on_failure.callback(local.unlink, missing_ok=True)
                checksum = _checksum(_copied(blocks, file))
            on_failure.pop_all()
        return Draft(local, self.file(name, Shard(rank, workers, checksum)))

    def open(self, name: Name, shard: Shard) -> IO[bytes]:
        """A local file, at its start, whose checksum is right. The caller closes it."""
        path = self.file(name, shard)
        with contextlib.ExitStack() as on_failure:
            if is_remote(path):  # fetched once, though it is read twice
                with spooling() as file:
                    checksum = _checksum(_copied(_blocks(path), file))
                on_failure.enter_context(file)
            else:
                checksum = _checksum(_blocks(path))
                with _as_damage(path):
                    file = on_failure.enter_context(path.open("rb"))
            if checksum != shard.checksum:
                raise DamagedError(f"{path} is damaged.")
            on_failure.pop_all()
        file.seek(0)
        return file

    def prune(
        self, confirmed: Name | None = None, kept: int = KEPT, before: Name | None = None
    ) -> None:
        """Keep the last few, and the last that every worker is known to have written."""
        last = sorted({name for name, _ in self.shards() if not before or name < before})[-kept:]
        for name, folder in self.folders().items():
            if last and name < last[0] and name != confirmed:
                with contextlib.suppress(UsageError):  # other workers are at it too
                    remove_folder(folder)


def require_own(checkpoints: Path, saved_by: str, run: str) -> None:
    """Both are ids of runs. What an earlier release wrote has none."""
    if saved_by and run and saved_by != run:
        raise UsageError(
            f"The last checkpoint in {checkpoints} belongs to another run. Move it away, and "
            "start again."
        )


@contextlib.contextmanager
def _as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (UsageError, OSError):
        raise DamagedError(f"{path} cannot be read.") from None


def _blocks(path: Path) -> Iterator[bytes]:
    with _as_damage(path), reading(path) as file:
        while block := file.read(_BLOCK):
            yield block


def _copied(blocks: Iterable[bytes | memoryview], file: IO[bytes]) -> Iterator[bytes | memoryview]:
    for block in blocks:
        file.write(block)
        yield block


def _checksum(blocks: Iterable[bytes | memoryview]) -> str:
    crc = 0
    for block in blocks:
        crc = zlib.crc32(block, crc)
    return f"{crc:08x}"


def _children(folder: Path) -> list[Path]:
    with explained(folder, "listed"), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return sorted(folder.iterdir(), key=str)
    return []
