"""Opening input, and replacing output whole."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import fsspec

from looseknit.errors import UsageError


@contextmanager
def reading(path: Path) -> Iterator[IO[bytes]]:
    """Decompresses by the file's ending. A failure names the file."""
    try:
        opened = fsspec.filesystem("file").open(str(path), compression="infer")
        with opened as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{path} cannot be read: {_reason(error)}.") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which becomes `path` only if the block ends well."""
    if path.is_char_device() or path.is_fifo():  # such as /dev/stdout
        yield path
        return
    draft = path.parent / f".{path.name}.{os.getpid()}.part"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            _flush(draft)  # or a power cut could leave the new name on an empty file
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {_reason(error)}.") from None


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error)
