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
from looseknit.files import outbox
from looseknit.files.paths import (
    AccessError,
    MissingError,
    explained,
    list_folder,
    reading,
    remove_folder,
    replacing,
    retried,
)
from looseknit.files.remote import is_remote, upload
from looseknit.files.spool import spooling

KEPT = 3
_BLOCK = 1 << 20
_FOLDER = re.compile(r"run(\d+)-epoch(\d+)-(\d+)")
_FILE = re.compile(r"worker(\d+)(?:-of-(\d+))?\.([0-9a-f]{8})\.safetensors")


class DamagedError(LooseknitError):
    """A checkpoint's file is not what was written, or is gone."""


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
    rank: int

    def publish(self) -> None:
        """It waits for the disk, and for a store as long as that answers. If the store does not,
        it raises, and the worker's newest draft is uploaded once the store is back."""
        if is_remote(self.file):
            try:
                return outbox.post(self.file.parent.with_name(f"worker{self.rank}"), self).wait()
            except AccessError as error:
                raise AccessError(
                    f"{self.file.parent.name} waits on this machine until the store takes it, or "
                    f"a later one. {error}"
                ) from None
        try:
            with replacing(self.file) as place:
                shutil.move(self.local, place)
        finally:
            self.discard()

    def send(self) -> None:
        with explained(self.file, "written"):
            upload(self.local, self.file)

    def absorb(self, earlier: "Draft") -> None:
        earlier.discard()

    def discard(self) -> None:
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
        return Draft(local, self.file(name, Shard(rank, workers, checksum)), rank)

    def open(self, name: Name, shard: Shard) -> IO[bytes]:
        """A local file, at its start, whose checksum is right. The caller closes it.

        An outage or a refusal is an `AccessError`, and no reason to take an earlier checkpoint.
        """
        path = self.file(name, shard)
        with reading_checkpoint(path):
            return retried(path, lambda: self._open(path, shard))

    def _open(self, path: Path, shard: Shard) -> IO[bytes]:
        with contextlib.ExitStack() as on_failure:
            if is_remote(path):  # fetched once, though it is read twice
                with spooling() as file:
                    checksum = _checksum(_copied(_blocks(path), file))
                on_failure.enter_context(file)
            else:
                with explained(path, "read"):
                    file = on_failure.enter_context(path.open("rb"))
                    checksum = _checksum(iter(lambda: file.read(_BLOCK), b""))
            if checksum != shard.checksum:
                raise DamagedError(f"{path} is damaged.")
            on_failure.pop_all()
        file.seek(0)
        return file

    def prune(
        self, confirmed: Name | None = None, kept: int = KEPT, before: Name | None = None
    ) -> None:
        """Keep the last few, and the last that every worker is known to have written."""
        if is_remote(self.path):
            with contextlib.suppress(AccessError):
                outbox.post_chore(self.path, lambda: self._prune(confirmed, kept, before)).wait()
        else:
            self._prune(confirmed, kept, before)

    def _prune(self, confirmed: Name | None, kept: int, before: Name | None) -> None:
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
def reading_checkpoint(path: Path) -> Iterator[None]:
    """Tells a file that is gone from one that cannot be had just now."""
    try:
        yield
    except MissingError:
        raise DamagedError(f"{path} is missing.") from None
    except AccessError as error:
        raise AccessError(
            f"{error} The checkpoint may well be whole, so no earlier one is used. Try again when "
            "it can be read, or move the file away if it is lost for good."
        ) from None


def _blocks(path: Path) -> Iterator[bytes]:
    with reading(path) as file:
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
    with contextlib.suppress(MissingError):
        return [folder / entry.name for entry in retried(folder, lambda: list_folder(folder))]
    return []
