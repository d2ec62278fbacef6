"""One job at a time in a run folder, however many of its workers share the disk.

Each worker locks a file of its own, named for its job. The system unlocks it when the process ends,
however it ends, and forked processes do not inherit the lock. A URL cannot be locked.
"""

import contextlib
import errno
import logging
import os
import sys
import time
import uuid
from collections.abc import Container, Iterator
from pathlib import Path

from looseknit.errors import UsageError
from looseknit.files.remote import is_remote

log = logging.getLogger(__name__)

_PREFIX = ".lock."
_DYING_SECONDS = 3.0  # for the workers of a job that was killed a moment ago


def require_idle(folder: Path, job: str = "") -> None:
    """Refuse a folder in which any other job is at work."""
    deadline = time.monotonic() + _DYING_SECONDS
    for file in () if is_remote(folder) else folder.glob(f"{_PREFIX}*"):
        if not file.name.startswith(f"{_PREFIX}{job}."):
            while _is_locked(file):
                if time.monotonic() > deadline:
                    raise UsageError(
                        f"Another job is running in {folder}. Stop it, add workers to it with "
                        "--join, or choose another folder."
                    )
                time.sleep(0.1)
            with contextlib.suppress(OSError):
                file.unlink()


@contextlib.contextmanager
def occupying(folder: Path, job: str, rank: int) -> Iterator[None]:
    if is_remote(folder):
        yield
        return
    require_idle(folder, job)
    path = folder / f"{_PREFIX}{job}.{rank}.{uuid.uuid4().hex[:8]}"
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("wb"))
        except OSError as error:
            raise UsageError(f"{folder} cannot be written: {error.strerror}.") from None
        stack.callback(_sweep, folder, job, path)
        try:
            os.lockf(file.fileno(), os.F_TLOCK, 0)
        except OSError as error:
            log.warning("%s cannot be locked (%s): start no other job in it.", folder, error)
        require_idle(folder, job)  # one that began at the same moment
        yield


def is_occupied(folder: Path) -> bool:
    """Not for a worker to ask: testing a lock would release its own."""
    return any(map(_is_locked, folder.glob(f"{_PREFIX}*")))


def ranks_in(folder: Path, job: str) -> Container[int]:
    """The job's workers that share this folder."""
    if is_remote(folder):
        return range(sys.maxsize)
    return {int(file.name.split(".")[3]) for file in folder.glob(f"{_PREFIX}{job}.*")}


def _sweep(folder: Path, job: str, own: Path) -> None:
    """Workers that were killed left their files."""
    for file in folder.glob(f"{_PREFIX}{job}.*"):
        if file == own or not _is_locked(file):
            file.unlink(missing_ok=True)


def _is_locked(path: Path) -> bool:
    try:
        with path.open("r+b") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN)
    return False
