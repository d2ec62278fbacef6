"""A command replaces only what the same command wrote and nobody has changed since, unless told to.

What a file holds cannot show that: predictions that were corrected by hand look like ours. So an
output's fingerprint is kept as an attribute of the file, or where it can have none, in the cache.
"""

import contextlib
import hashlib
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from looseknit.errors import UsageError
from looseknit.files.cache import cache_folder
from looseknit.files.paths import explained, is_stream, list_folder, size_of, stamp
from looseknit.files.remote import is_remote

_ATTRIBUTE = "user.looseknit.output"


@contextlib.contextmanager
def claiming(path: Path, kind: str, overwrite: bool, option: str = "--overwrite") -> Iterator[None]:
    """Round the writing of a file. `kind` names its content, such as "predictions"."""
    with explained(path, "written"):
        if path.is_dir():
            raise UsageError(f"{path} is a folder. Name a file.")
        if not overwrite:
            _require_ours([path], kind, option)
    with _unwinding():
        yield
    _mark(path, kind)


@contextlib.contextmanager
def claiming_folder(folder: Path, kind: str, overwrite: bool) -> Iterator[None]:
    """Round the writing of files in a folder. What the block leaves alone does not become ours."""
    with explained(folder, "written"):
        if folder.is_file():
            raise UsageError(f"{folder} is a file. Name a folder.")
        before = {path: stamp(path) for path in _contents(folder)}
        if not overwrite:
            _require_ours(before, kind, "--overwrite")
    with _unwinding():
        yield
    for path in _contents(folder):
        if before.get(path) != stamp(path):
            _mark(path, kind)


def is_ours(path: Path, kind: str) -> bool:
    marks = []
    with contextlib.suppress(OSError):
        marks.append(_record_of(path).read_bytes())
    if not is_remote(path) and hasattr(os, "getxattr"):
        with contextlib.suppress(OSError):
            marks.append(os.getxattr(path, _ATTRIBUTE))
    return bool(marks) and path.is_file() and _fingerprint(path, kind) in marks


@contextlib.contextmanager
def _unwinding() -> Iterator[None]:
    """SIGTERM, as `timeout` and schedulers send it, would otherwise leave the draft behind."""
    with contextlib.ExitStack() as stack:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        yield


def _require_ours(paths: Iterable[Path], kind: str, option: str) -> None:
    for path in paths:
        in_use = not is_stream(path) and path.exists() and (path.is_dir() or size_of(path))
        if in_use and not is_ours(path, kind):
            raise UsageError(
                f"{path} exists, and is not this command's own {kind}, unchanged. "
                f"Write somewhere else, or add {option} to replace it."
            )


def _mark(path: Path, kind: str) -> None:
    """If it fails, the next command asks before it replaces the file."""
    with contextlib.suppress(OSError, UsageError):
        if not is_stream(path) and path.is_file():
            mark = _fingerprint(path, kind)
            if not is_remote(path) and hasattr(os, "setxattr"):
                with contextlib.suppress(OSError):
                    return os.setxattr(path, _ATTRIBUTE, mark)
            _record_of(path).write_bytes(mark)


def _fingerprint(path: Path, kind: str) -> bytes:
    """With the name, because a file that was renamed is one that somebody means to keep."""
    if is_remote(path):
        content = stamp(path)
    else:
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
    return _digest(kind, path.resolve().name, content).encode()


def _record_of(path: Path) -> Path:
    return cache_folder("outputs") / _digest(str(path.resolve()))


def _contents(folder: Path) -> list[Path]:
    entries = list_folder(folder) if folder.is_dir() else []
    return [folder / entry.name for entry in entries if not entry.name.startswith(".")]


def _digest(*texts: str) -> str:
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:32]
