"""Writes to a store that training need not wait for, and that outlast an outage.

Each path has an uploader, whose thread sends one write until the store takes it. The writes that
come meanwhile merge into one, so an outage costs no more than two of them.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from looseknit.errors import UsageError
from looseknit.files.paths import AccessError, MissingError, explained, read_whole, replacing

log = logging.getLogger(__name__)

SILENCE_SECONDS = 5.0
"""A store that takes longer over a small question is not waited for."""
_RETRY_SECONDS, _LOOK_SECONDS, _LONGEST_SECONDS = 5.0, 1.0, 3600.0


class PendingWrite(Protocol):
    def send(self) -> None:
        """After a UsageError it is called again."""

    def absorb(self, earlier: Any) -> None:
        """Take the place of one that has not been tried."""

    def discard(self) -> None:
        """Free what it holds, whether or not it was sent."""


@dataclass
class Addition:
    """For the end of a file. An object cannot grow, so it is written anew."""

    path: Path
    data: bytearray
    opening: bytes = b""
    """For a file that is new."""
    _may_be_there: bool = False

    def send(self) -> None:
        try:
            held = read_whole(self.path, pauses=())
        except MissingError:
            held = self.opening
        if not (self._may_be_there and self.data in held):
            self._may_be_there = True  # an upload can arrive though its answer is lost
            with replacing(self.path) as draft:
                draft.write_bytes(held + self.data)

    def absorb(self, earlier: "Addition") -> None:
        earlier.data += self.data
        self.data = earlier.data

    def discard(self) -> None:
        pass


@dataclass(frozen=True)
class _Chore:
    path: Path
    action: Callable[[], None]

    def send(self) -> None:
        with contextlib.suppress(UsageError), explained(self.path, "written"):
            self.action()

    def absorb(self, earlier: "_Chore") -> None:
        pass

    def discard(self) -> None:
        pass


class Uploader:
    def __init__(self, path: Path) -> None:
        self.path, self.trouble = path, ""
        self._next: PendingWrite | None = None
        self._is_empty, self._is_abandoned = False, False

    def wait(self) -> None:
        """Until all is sent. Once the store fails or is silent it raises, and sending goes on."""
        deadline = time.monotonic() + _LONGEST_SECONDS
        while True:
            with _changed:
                _changed.wait_for(lambda: self._is_empty or self.trouble, _LOOK_SECONDS)
                if self._is_empty:
                    return
                if self.trouble:
                    raise AccessError(self.trouble)
            if time.monotonic() > deadline or not _answers(self.path):
                self.trouble = f"The store of {self.path.parent} does not answer."

    def _put(self, write: PendingWrite) -> None:
        if self._next:
            write.absorb(self._next)
        self._next = write

    def _run(self) -> None:
        while write := self._take():
            try:
                self._send(write)
            except Exception:  # no client's bug may stop the later ones
                log.exception("%s could not be written.", self.path)
            finally:
                write.discard()

    def _take(self) -> PendingWrite | None:
        with _changed:
            write, self._next = self._next, None
            if write is None:
                self._is_empty = True
                if not self._is_abandoned:
                    del _uploaders[str(self.path)]
                _changed.notify_all()
            return write

    def _send(self, write: PendingWrite) -> None:
        has_failed = False
        while not self._is_abandoned:
            try:
                write.send()
                self.trouble = ""
                return
            except UsageError as error:
                if not has_failed:
                    log.warning("%s It is kept, and tried again.", error)
                with _changed:
                    self.trouble, has_failed = str(error), True
                    _changed.notify_all()
                    _changed.wait_for(lambda: not self.trouble, _RETRY_SECONDS)


_uploaders: dict[str, Uploader] = {}
_changed = threading.Condition()


def post(path: Path, write: PendingWrite) -> Uploader:
    """It returns at once. Writes for one path are of one kind, and are sent in order."""
    with _changed:
        if (uploader := _uploaders.get(str(path))) is None:
            uploader = _uploaders[str(path)] = Uploader(path)
            threading.Thread(target=uploader._run, name="looseknit-outbox", daemon=True).start()
        uploader._put(write)
        return uploader


def post_chore(path: Path, action: Callable[[], None]) -> Uploader:
    """For what the next one makes up for, so that it is tried only once."""
    return post(path, _Chore(path, action))


def drain(folder: Path) -> None:
    """Try now whatever is left for that folder, and wait as `Uploader.wait` does."""
    for uploader in _uploaders_in(folder):
        with _changed:
            uploader.trouble = ""
            _changed.notify_all()
        uploader.wait()


def abandon(folder: Path) -> None:
    """Or it could arrive in the middle of the next job."""
    with _changed:
        for uploader in _uploaders_in(folder):
            uploader._is_abandoned, uploader.trouble = True, ""
            del _uploaders[str(uploader.path)]
        _changed.notify_all()


def _uploaders_in(folder: Path) -> list[Uploader]:
    within = str(folder).rstrip("/") + "/"
    with _changed:
        return [uploader for name, uploader in _uploaders.items() if name.startswith(within)]


def _answers(path: Path) -> bool:
    """A long upload and an outage look alike from outside, so the store is asked something else."""
    answered = threading.Event()

    def ask() -> None:
        with contextlib.suppress(UsageError):
            path.exists()
            answered.set()

    threading.Thread(target=ask, name="looseknit-probe", daemon=True).start()
    return answered.wait(SILENCE_SECONDS)
