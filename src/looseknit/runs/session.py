"""One job's hold on a run folder: the lock, which run it trains, and its begin and finish.

Nothing is removed to make room for a new run. One that is to replace another's work trains in the
folder's `overwriting/`, and takes the other's place only when its model is whole.
"""

import contextlib
import logging
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from looseknit.errors import DiskFullError, LooseknitError, UsageError
from looseknit.files import outbox
from looseknit.files.paths import explained, move, read_whole, reading, remove_folder, replacing
from looseknit.files.remote import is_remote
from looseknit.runs.checkpoints import Checkpoints
from looseknit.runs.folder import Identity, RunFolder
from looseknit.runs.lock import occupying
from looseknit.runs.model_file import write_model

log = logging.getLogger(__name__)

PAUSES = (1.0, 2.0, 4.0, 8.0, 15.0, 30.0)
"""Seconds before each new attempt to write the model, or what a store has yet to take."""


class Session:
    def __init__(self, out: RunFolder, command: dict[str, Any], overwrite: bool = False) -> None:
        """`command` is all that the user said of the run. It is empty for their own loop."""
        self.out, self.command, self.overwrite = out, command, overwrite
        self.folder = out
        """Where the run's files are while it trains."""
        self.resumes = False
        self.id = ""
        """Empty until the run begins, unless its folder already has one."""

    @property
    def advice(self) -> str:
        if self.command:
            return self.out.advice
        return f"To resume from {self.out.path}, run the same command again."

    @contextlib.contextmanager
    def locked(self, job: str = "", rank: int = 0) -> Iterator[None]:
        """However the block ends, a store then has a minute to take what is left for it."""
        self._require_folder()
        with occupying(self.out.path, job or uuid.uuid4().hex, rank):
            try:
                yield
            finally:
                try:
                    self.persistently(lambda: outbox.drain(self.out.path))
                except LooseknitError as error:
                    log.warning("The last logs or checkpoint are not stored. %s", error)

    def find_run(self) -> None:
        """Choose between going on and beginning, or refuse. It writes nothing, and its answer
        holds only under the lock."""
        if folder := self.unfinished():
            self._go_on_in(folder)
            if folder.is_finished() and not folder.saved() and not self._is_a_sites():
                raise UsageError(
                    f"{folder.path} holds a finished run, and no checkpoint to go on from. "
                    f"{self._remedy()}"
                )
        else:
            self._begin_in_free_folder()

    def join_run(self, run: str) -> None:
        """As `find_run`, for a worker that comes late to the run with that id."""
        for folder in (self.out.replacement, self.out):
            if folder.identity().id == run:
                return self._go_on_in(folder)
        if not self.overwrite and self.out.is_of(self.command) and not self.out.has_work():
            self.folder, self.resumes = self.out, not self.command
        else:
            self._begin_in_free_folder()
        self.id = run

    def unfinished(self) -> RunFolder | None:
        """The folder in which this command's run can go on, unless it is to begin again."""
        if self.overwrite:
            return None
        if self.out.replacement.is_of(self.command):
            return self.out.replacement
        if not self.out.is_of(self.command):
            return None
        # A script, or a site's server, decides for itself whether anything is left to train.
        may_go_on = not self.command or self._is_a_sites() or not self.out.has_whole_model()
        return self.out if may_go_on else None

    def begin(
        self, task: dict[str, Any], machine: dict[str, Any], files: Mapping[str, str] = {}
    ) -> None:
        """By one worker of those that share the disk. `files` are texts that prediction needs."""
        folder, self.id = self.folder, self.id or uuid.uuid4().hex
        if self.resumes:
            folder.identify(Identity(self.id, not self.command, folder.is_finished()))
            Checkpoints(folder.checkpoints).remove_drafts()
            return
        self._require_free(files)  # again, since a URL cannot be locked
        scripts_own = not self.command and folder.config.exists() and folder.command() is None
        folder.clear(but=[folder.config.name])
        folder.identify(Identity(self.id, not self.command, finished=False))
        if not scripts_own:
            folder.write_config(self.command, task, machine)
        for name, text in files.items():
            with replacing(folder.path / name) as draft:
                draft.write_text(text, encoding="utf-8")

    def finish(self, model: Iterable[bytes | memoryview], summary: dict[str, Any]) -> None:
        """`model` is a safetensors file. Call it within `persistently`."""
        folder = self.folder
        outbox.drain(self.out.path)
        if folder.identity().id not in (self.id, ""):
            raise LooseknitError(f"Another run has taken {folder.path}, so no model is written.")
        checkpoints = Checkpoints(folder.checkpoints)
        checkpoints.remove_drafts()
        try:
            self._keep_users_files()
            folder.write_summary(summary)
            with replacing(folder.model) as draft, draft.open("wb") as file:
                write_model(file, model)
            folder.identify(Identity(self.id, not self.command, finished=True))
        except DiskFullError:
            checkpoints.prune(kept=1)
            raise
        if folder != self.out:
            self._take_the_old_runs_place()

    def persistently(self, finish: Callable[[], None]) -> None:
        """A full disk may be cleared, and a store may come back."""
        for pause in (*PAUSES, None):
            try:
                return finish()
            except UsageError as error:
                if pause is None:
                    outbox.abandon(self.out.path)
                    raise LooseknitError(f"{error} {self.advice}") from None
                log.warning("%s Trying again in %g s.", error, pause)
                time.sleep(pause)

    def _go_on_in(self, folder: RunFolder) -> None:
        self.folder, self.resumes, self.id = folder, True, folder.identity().id

    def _begin_in_free_folder(self) -> None:
        out = self.folder = self.out
        self._require_free()
        foreign = self.overwrite and out.config.exists() and out.command() is None
        apart = foreign or self._holds_work() or out.latest() != out
        self.folder, self.resumes, self.id = out.replacement if apart else out, False, ""

    def _require_free(self, files: Iterable[str] = ()) -> None:
        out = self.out
        self._require_folder()
        if self.overwrite or self.folder != out:
            return
        if (command := out.command()) is None:
            for file in (*out.files(), *out.saved(), *(out.path / name for name in files)):
                if file.exists() and (self.command or file != out.config):
                    raise UsageError(f"{file} is not from a looseknit run. {self._remedy()}")
        elif self._holds_work() or (out.metrics.exists() and not out.is_of(self.command)):
            kind = "another kind of run" if bool(command) != bool(self.command) else "a run"
            raise UsageError(f"{out.path} already holds {kind}. {self._remedy()}")

    def _require_folder(self) -> None:
        if self.out.path.is_file():
            raise UsageError(f"{self.out.path} is a file. Name a folder.")

    def _holds_work(self) -> bool:
        return bool(self.out.model.exists() or self.out.saved() or self.out.replacement.saved())

    def _remedy(self) -> str:
        return "Choose another --out, or add --overwrite." if self.command else "Name a new folder."

    def _is_a_sites(self) -> bool:
        return self.command.get("fed") == "join"

    def _keep_users_files(self) -> None:
        """A script may give its own files the names of ours, as `save_pretrained` does."""
        folder = self.folder
        found = folder.model.exists() and folder.inspect_model()
        if found and found.whole and not found.has_checksum:
            _set_aside(folder.model, found.checksum)
        if not self.command and folder.summary.is_file():
            text = read_whole(folder.summary)
            if not (b'"workers"' in text and b'"strategy"' in text):
                _set_aside(folder.summary, f"{zlib.crc32(text):08x}")

    def _take_the_old_runs_place(self) -> None:
        """The new model moves last, so a resume can do it all again."""
        new, out = self.folder, self.out
        with explained(out.path, "written"):
            if out.model.is_file() and not is_remote(out.path):
                shutil.copymode(out.model, new.model)
            names = {str(f).removeprefix(f"{new.path}/") for f in _files_below(new.path)}
            out.clear(but=names - {out.model.name})
            saved = {name for name in names if name.startswith(f"{new.checkpoints.name}/")}
            for name in names - saved - {new.model.name}:
                with (
                    reading(new.path / name) as source,
                    replacing(out.path / name) as draft,
                    draft.open("wb") as copy,
                ):
                    shutil.copyfileobj(source, copy)
            move(new.model, out.model)
            self.folder = out
            new.config.unlink()
            for name in saved:
                move(new.path / name, out.path / name)
        with contextlib.suppress(UsageError):
            remove_folder(new.path)


def _set_aside(file: Path, checksum: str) -> None:
    move(file, kept := file.with_suffix(f".{checksum}{file.suffix}"))
    log.warning("%s was not written by this run, and is now %s.", file, kept.name)


def _files_below(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.is_dir():
            yield from _files_below(path)
        elif not path.name.startswith("."):
            yield path
