"""What takes long to make from files is made once, and kept on this machine until they change."""

import atexit
import contextlib
import fcntl
import functools
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

from looseknit.files.paths import explained, replacing, stamp

_KEPT_SECONDS = 30 * 24 * 3600


def cached(
    kind: str, files: Sequence[Path], key: object, write: Callable[[IO[bytes]], None]
) -> Path:
    """The file that `write` fills. Of processes that ask at once, one writes and the rest wait.

    The text of `key` must name all else that it depends on.
    """
    versions = [(str(file.absolute()), stamp(file)) for file in files]
    entry = cache_folder(kind) / hashlib.sha256(ascii([versions, key]).encode()).hexdigest()[:32]
    with explained(entry, "written"), entry.with_suffix(".lock").open("wb") as lock:
        with contextlib.suppress(OSError):  # on a disk without locks, each does the work
            fcntl.flock(lock, fcntl.LOCK_EX)
        if entry.exists():
            entry.touch()  # it is in use, so it is not old
        else:
            remove_old_beside(entry)
            with replacing(entry) as draft, draft.open("wb") as file:
                write(file)
    return entry


def cache_folder(kind: str) -> Path:
    """Where the home cannot be written, one that lasts as long as this process."""
    with contextlib.suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("LOOSEKNIT_CACHE") or Path.home() / ".cache/looseknit", kind)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return _temporary_folder()


def remove_old_beside(entry: Path) -> None:
    if entry.name.startswith("0"):  # now and then, since it lists them all
        for other in entry.parent.iterdir():
            with contextlib.suppress(OSError):
                if other.stat().st_mtime < time.time() - _KEPT_SECONDS:
                    other.unlink()


@functools.cache
def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="looseknit-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
