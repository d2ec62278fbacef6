"""Checkpoints on disk: a folder each, with a checksummed file for each worker that wrote here."""

import contextlib
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from looseknit.errors import LooseknitError, UsageError
from looseknit.files.paths import explained, reading, remove_folder, replacing

KEPT = 3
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

    def write(self, name: Name, rank: int, workers: int, data: bytes) -> None:
        file = self.file(name, Shard(rank, workers, _checksum(data)))
        with replacing(file) as draft:
            draft.write_bytes(data)

    def read(self, name: Name, shard: Shard) -> bytes:
        path = self.file(name, shard)
        with contextlib.suppress(UsageError), reading(path) as file:
            if _checksum(data := file.read()) == shard.checksum:
                return data
        raise DamagedError(f"{path} is damaged or cannot be read.")

    def prune(self, confirmed: Name | None) -> None:
        """Keep the last few, and the last that every worker is known to have written."""
        written = sorted({name for name, _ in self.shards()})
        kept = {*written[-KEPT:], confirmed}
        for name, folder in self.folders().items():
            if written and name < written[-KEPT:][0] and name not in kept:
                with contextlib.suppress(UsageError):  # other workers are at it too
                    remove_folder(folder)


def _checksum(data: bytes) -> str:
    return f"{zlib.crc32(data):08x}"


def _children(folder: Path) -> list[Path]:
    with explained(folder, "listed"), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return sorted(folder.iterdir(), key=str)
    return []
