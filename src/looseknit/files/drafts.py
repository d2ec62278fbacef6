"""A local file is written under a hidden name beside its own, and renamed when it is whole."""

import contextlib
import os
import re
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from looseknit.files.machine import machine_id

_DRAFT = re.compile(r"\.(?P<name>.+)\.(?:(?P<machine>[0-9a-f]{8})-\w{8}-)?(?P<pid>\d{1,7})\.part")
_LONGEST_NAME = 50  # characters, which may take four bytes each of the 255
# A process on another machine cannot be asked if it lives.
_SUPERSEDED_SECONDS, _FORGOTTEN_SECONDS = 60, 24 * 3600
_MANY_FILES = 1000
_crowded: set[Path] = set()
"""Folders, such as caches, that would be slow to list again for each file that they get."""


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """It keeps the mode and owner of a file that it replaces, and is private until then."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path)
    writer = f"{machine_id('pid')}-{os.urandom(4).hex()}-{os.getpid()}"
    draft = path.with_name(f".{path.name[:_LONGEST_NAME]}.{writer}.part")
    try:
        draft.touch(0o600 if path.exists() else 0o666, exist_ok=False)
        yield draft
        with draft.open("r+b") as file:
            _inherit(file.fileno(), path)
            os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _inherit(draft: int, path: Path) -> None:
    with contextlib.suppress(OSError):  # there is no such file, or its disk keeps no modes
        old = path.stat()
        mode = stat.S_IMODE(old.st_mode)
        with contextlib.suppress(OSError):  # only root may give a file away
            os.fchown(draft, old.st_uid, -1)
        try:
            os.fchown(draft, -1, old.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3  # our group is not the one trusted
        os.fchmod(draft, mode)


def _remove_abandoned(path: Path) -> None:
    """The drafts that killed processes left in its folder."""
    if path.parent in _crowded:
        return
    with contextlib.suppress(OSError):
        names = os.listdir(path.parent)  # noqa: PTH208
        if len(names) > _MANY_FILES:
            _crowded.add(path.parent)
        for draft in filter(None, map(_DRAFT.fullmatch, names)):
            with contextlib.suppress(OSError):  # another writer was quicker
                if _is_abandoned(draft, path):
                    path.with_name(draft[0]).unlink()


def _is_abandoned(draft: re.Match[str], path: Path) -> bool:
    if draft["machine"] == machine_id("pid"):
        try:
            os.kill(int(draft["pid"]), 0)
        except ProcessLookupError:
            return True
        return False
    idle = time.time() - path.with_name(draft[0]).stat().st_mtime
    if draft["name"] == path.name[:_LONGEST_NAME]:
        return idle > _SUPERSEDED_SECONDS
    return bool(draft["machine"]) and idle > _FORGOTTEN_SECONDS
