"""Finding and opening input, and replacing output whole, on this machine or at a URL."""

import errno
import glob
import lzma
import os
import re
import shutil
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple, TypeVar

import fsspec

from looseknit.errors import DiskFullError, UsageError
from looseknit.files import remote
from looseknit.files.drafts import drafting

_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_ABSENCE = (FileNotFoundError, NotADirectoryError)

PAUSES = (0.5, 1.0, 2.0)
"""Seconds before a store is asked again, beyond what its client does."""

Result = TypeVar("Result")


class MissingError(UsageError):
    """The disk or the store answered that there is no such file."""


class AccessError(UsageError):
    """The disk or the store failed or refused, which says nothing about the file."""


def locate(name: str | os.PathLike[str], directory: Path = Path()) -> Path:
    """A path, or for a URL an object that behaves as one. `directory` is tried first."""
    if isinstance(name, str) and remote.is_url(name):
        return remote.path_at(name)
    if isinstance(name, Path) or remote.is_remote(name):
        return name  # type: ignore[return-value]
    there = directory / name
    return there if directory.absolute() != Path.cwd() and _matches(there) else Path(name)


def find_files(names: Sequence[str], directory: Path = Path()) -> list[Path]:
    """Files as named, and in order of name those in folders or that match patterns."""
    files = []
    for name in names:
        with explained(name, "read"):
            found = [file for path in _matches(locate(name, directory)) for file in _files_in(path)]
        if not found:
            problem = "holds no files" if locate(name).exists() else "does not exist"
            raise UsageError(f"{name} {problem}. Name files, folders or patterns such as 'day_*'.")
        files += found
    return files


class Entry(NamedTuple):
    name: str
    path: str
    """For `locate`."""
    is_dir: bool


def list_folder(folder: Path) -> list[Entry]:
    """In order of name. It asks the system once, however many entries there are."""
    with explained(folder, "listed"):
        if not remote.is_remote(folder):
            with os.scandir(folder) as entries:
                return sorted(Entry(entry.name, entry.path, entry.is_dir()) for entry in entries)
        system, own = remote.system_of(folder)
        kinds = {found["name"].rstrip("/"): found["type"] for found in system.ls(own, detail=True)}
        kinds.pop(own.rstrip("/"), None)  # some tools mark a folder with an empty object
        names = {name.rpartition("/")[2]: kind == "directory" for name, kind in kinds.items()}
        return sorted(Entry(name, str(folder / name), is_dir) for name, is_dir in names.items())


def is_compressed(path: Path) -> bool:
    return fsspec.utils.infer_compression(path.name) is not None


def plain_suffix(path: Path) -> str:
    """In lower case, and without that of its compression."""
    return (Path(path.stem) if is_compressed(path) else path).suffix.lower()


def stamp(path: Path) -> str:
    """Changes when the file does."""
    with explained(path, "read"):
        return remote.version_of(path)


def size_of(path: Path) -> int:
    with explained(path, "read"):
        return path.stat().st_size


@contextmanager
def reading(path: Path) -> Iterator[IO[bytes]]:
    """Decompresses by the file's ending. A failure names the file."""
    with explained(path, "read"):
        system, name = remote.system_of(path)
        with system.open(name, compression=fsspec.utils.infer_compression(path.name)) as file:
            yield file


def retried(
    path: Path, read: Callable[[], Result], pauses: Sequence[float] | None = None
) -> Result:
    """If `path` is at a store, that has a few seconds to come back."""
    for pause in (PAUSES if pauses is None else pauses) if remote.is_remote(path) else ():
        with suppress(AccessError):
            return read()
        time.sleep(pause)
    return read()


def read_whole(path: Path, pauses: Sequence[float] | None = None) -> bytes:
    def read() -> bytes:
        with reading(path) as file:
            return file.read()

    return retried(path, read, pauses)


@contextmanager
def local_copy(path: Path) -> Iterator[Path]:
    if not remote.is_remote(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        with explained(path, "read"):
            system, name = remote.system_of(path)
            system.get_file(name, str(Path(folder, path.name)))
        yield Path(folder, path.name)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A local path to write to, which becomes `path` only if the block ends well."""
    with explained(path, "written"):
        if remote.is_remote(path):
            with tempfile.TemporaryDirectory() as folder:
                yield Path(folder, path.name)
                remote.upload(Path(folder, path.name), path)
        elif is_stream(path) and path.is_file():  # opening it anew would undo the shell's >>
            with tempfile.NamedTemporaryFile() as held:
                yield Path(held.name)
                with Path(held.name).open("rb") as source, path.open("ab") as file:
                    shutil.copyfileobj(source, file)
        elif is_stream(path):
            yield path
        else:
            with drafting(path.resolve()) as draft:  # a link stays a link
                yield draft


def is_stream(path: Path) -> bool:
    """Such as /dev/stdout or a pipe, which is written to and never replaced."""
    if remote.is_remote(path):
        return False
    inherited = re.fullmatch(r"/dev/std(out|err)|/(dev|proc/self)/fd/\d+", str(path))
    return bool(inherited) or path.is_char_device() or path.is_fifo()


def require_apart(out: Path, inputs: Iterable[Path]) -> None:
    if out.resolve() in (path.resolve() for path in inputs):
        raise UsageError(f"{out} is an input of this command. Write to another file.")


def append(path: Path, data: bytes) -> None:
    with explained(path, "written"):
        if remote.is_remote(path):  # an object cannot grow
            with replacing(path) as draft:
                draft.write_bytes((path.read_bytes() if path.exists() else b"") + data)
        else:
            with path.open("ab") as file:
                file.write(data)


def move(source: Path, path: Path) -> None:
    """Within one disk or store."""
    with explained(path, "written"):
        if remote.is_remote(path):
            with local_copy(source) as local:
                remote.upload(local, path)
            source.unlink()
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(source, path)


def remove_folder(path: Path) -> None:
    with explained(path, "removed"):
        if remote.is_remote(path):
            remote.remove_tree(path)
        elif path.is_symlink():
            path.unlink()
        else:
            shutil.rmtree(path)


@contextmanager
def explained(path: Path | str, done: str) -> Iterator[None]:
    """Turns a failure of the file system into a message that names the path."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, (OSError, *_DAMAGE)) and not remote.is_clients(error):
            raise
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        if isinstance(error, FileNotFoundError):
            reason = "No such file or directory"
        raise _kind_of(error)(f"{path} cannot be {done}: {reason}.") from None


def _kind_of(error: Exception) -> type[UsageError]:
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return DiskFullError
    if isinstance(error, _ABSENCE):
        return MissingError
    return UsageError if isinstance(error, _DAMAGE) else AccessError


def _matches(path: Path) -> list[Path]:
    """What exists is taken by its name, and only the rest as a pattern."""
    if path.exists():
        return [path]
    if not _has_magic(path):
        return []
    fixed = next(parent for parent in path.parents if not _has_magic(parent) or parent.exists())
    pattern = "/".join(path.parts[len(fixed.parts) :])
    return [match for match in sorted(fixed.glob(pattern), key=str) if not _is_hidden(match)]


def _has_magic(path: Path) -> bool:
    if getattr(path, "is_web", False):  # not in its login, its address or its query
        return "?" not in str(path) and glob.has_magic("".join(path.parts[1:]))
    return glob.has_magic(remote.system_of(path)[1] if remote.is_remote(path) else str(path))


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    inside = ((path / entry.name, entry.is_dir) for entry in list_folder(path))
    visible = ((child, is_dir) for child, is_dir in inside if not _is_hidden(child))
    return [file for child, is_dir in visible for file in (_files_in(child) if is_dir else [child])]


def _is_hidden(path: Path) -> bool:
    """Hadoop and Spark leave `_SUCCESS` and `.crc` files beside the data."""
    return path.name.startswith((".", "_"))
