"""What a run keeps. Copied alone to another machine, the folder predicts."""

import json
import logging
import os
import shlex
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from looseknit.errors import UsageError, require_extra
from looseknit.files import outbox
from looseknit.files.paths import (
    AccessError,
    append,
    explained,
    locate,
    read_whole,
    reading,
    remove_folder,
    replacing,
    require_apart,
)
from looseknit.files.remote import is_remote
from looseknit.files.texts import read_lines
from looseknit.redaction import without_secrets
from looseknit.runs.checkpoints import Checkpoints
from looseknit.runs.model_file import Inspection, inspect

log = logging.getLogger(__name__)

FORMAT_VERSION, FM_FORMAT_VERSION = 1, 2


class Identity(NamedTuple):
    """The defaults are for a folder from before runs had one."""

    id: str = ""
    own_loop: bool = False
    finished: bool = True
    """Whether a model in the folder is the run's result, and not one that its script saved."""


@dataclass(frozen=True)
class RunFolder:
    path: Path
    tensorboard: bool = False
    """Whether metrics also go to a TensorBoard log."""

    @staticmethod
    def at(
        name: "str | os.PathLike[str] | RunFolder",
        directory: Path = Path(),
        tensorboard: bool = False,
    ) -> "RunFolder":
        """A store that is out of reach, or that refuses us, is found out here."""
        if isinstance(name, RunFolder):
            return name
        if tensorboard:
            require_extra("tensorboard", "tensorboard")
        with explained(str(name), "reached"):
            folder = RunFolder(locate(name, directory), tensorboard)
            folder.config.exists()
        return folder

    @property
    def config(self) -> Path:
        return self.path / "config.json"

    @property
    def model(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def activity(self) -> Path:
        return self.path / "activity.jsonl"

    @property
    def status(self) -> Path:
        return self.path / ".status.json"

    @property
    def events(self) -> Path:
        return self.path / "tensorboard" / "events.out.tfevents.0.looseknit"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def advice(self) -> str:
        return f"To go on: looseknit resume {shlex.quote(str(self.path))}"

    @property
    def replacement(self) -> "RunFolder":
        """Where a run that is to overwrite this one trains."""
        return RunFolder(self.path / "overwriting", self.tensorboard)

    def latest(self) -> "RunFolder":
        """The run that was begun last."""
        return self.replacement if self.replacement.config.is_file() else self

    def require_model(self) -> None:
        if not self.model.is_file():
            raise UsageError(
                f"{self.model} is missing: the run has not finished. If it is no longer training: "
                f"looseknit resume {shlex.quote(str(self.path))}"
            )

    def nothing_saved(self) -> UsageError:
        return UsageError(
            f"{self.path} has no model and no checkpoint. Wait for the first, or if the run has "
            "stopped, start it again."
        )

    def require_whole(self, model: IO[bytes]) -> None:
        if not inspect(model).whole:
            first = f", move {self.replacement.path} away, and run" * (self.latest() != self)
            raise UsageError(
                f"{self.model} is damaged. To rebuild it from the last checkpoint{first}: "
                f"looseknit resume {shlex.quote(str(self.path))}"
            )

    def outside(self, name: str, data: Iterable[Path] = ()) -> Path:
        """The path of an output, which must replace neither the run's files nor that data."""
        require_apart(out := locate(name), [*self.files(), *data])
        return out

    def files(self) -> tuple[Path, ...]:
        """Those that any run may have."""
        logs = self.metrics, self.activity, self.events
        return self.model, self.summary, *logs, self.config, self._identity

    def saved(self) -> list[Path]:
        """The checkpoints' folders, oldest first."""
        return [path for _, path in sorted(Checkpoints(self.checkpoints).folders().items())]

    def has_work(self) -> bool:
        return bool(self.saved()) or self.is_finished()

    def is_finished(self) -> bool:
        return self.model.exists() and self.identity().finished

    def has_whole_model(self) -> bool:
        return self.is_finished() and self.inspect_model().whole

    def inspect_model(self) -> Inspection:
        with reading(self.model) as file:
            return inspect(file)

    def identity(self) -> Identity:
        """Without its file, the checkpoints say which run it is."""
        if self._identity.is_file():
            text = read_whole(self._identity)
            with suppress(ValueError, TypeError):
                return Identity(**json.loads(text))
        return Identity()

    def identify(self, identity: Identity) -> None:
        if identity != self.identity():
            _write_json(self._identity, identity._asdict())

    def is_of(self, command: dict[str, Any]) -> bool:
        """The secrets of URLs are not stored, and may change from one start to the next."""
        return without_secrets(self.command()) == without_secrets(command)

    def command(self) -> dict[str, Any] | None:
        """Empty for a user's own loop, and None if there is no run here."""
        try:
            return dict(self.read_config()["command"])
        except AccessError:
            raise
        except UsageError:
            return None

    def clear(self, but: Container[str] = ()) -> None:
        """The model goes first, so that it never stands beside another run's config."""
        with explained(self.path, "written"):
            for file in self.files():
                if file.name not in but and file.is_file():
                    file.unlink()
        for checkpoint in self.saved():
            remove_folder(checkpoint)

    def write_config(
        self, command: dict[str, Any], task: dict[str, Any], machine: dict[str, Any]
    ) -> None:
        # The task is left whole: it names no files, and its classes may be URLs.
        command, machine = without_secrets(command), without_secrets(machine)
        facts = {"command": command, "task": task, "machine": machine}
        version = FM_FORMAT_VERSION if task.get("name") == "fm" else FORMAT_VERSION
        _write_json(self.config, {"format_version": version} | facts)

    def record(self, metrics: dict[str, Any]) -> None:
        """Like `note`, it never waits for a store. The `Session` does, at its end."""
        _log(self.metrics, _as_lines(metrics))
        if self.tensorboard:
            from looseknit.runs import tensorboard

            _log(self.events, tensorboard.scalars(metrics), tensorboard.opening())

    def note(self, *entries: dict[str, Any]) -> None:
        _log(self.activity, _as_lines(*entries))

    def rewind(self, epoch: int, step: int = 0) -> None:
        """Keep the metrics up to that epoch or round, or if they have neither, up to that step.

        The later ones are to be trained again.
        """
        if self.metrics.is_file():
            lines = read_whole(self.metrics).splitlines(keepends=True)
            kept = [line for line in lines if not _is_later(line, epoch, step)]
            if kept != lines:
                with replacing(self.metrics) as draft:
                    draft.write_bytes(b"".join(kept))

    def write_summary(self, summary: dict[str, Any]) -> None:
        _write_json(self.summary, summary)

    def read_text(self, name: str) -> str:
        return "\n".join(read_lines(self.path / name))

    def read_summary(self) -> dict[str, Any]:
        text = read_whole(self.summary)
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError):
            raise UsageError(f"{self.summary} is damaged.") from None

    def read_config(self) -> dict[str, Any]:
        if self.identity().own_loop:  # whose script may keep a config.json of its own here
            return {"format_version": FORMAT_VERSION, "command": {}, "task": {}, "machine": {}}
        if not self.config.is_file():
            raise UsageError(f"{self.path} has no config.json. Name the --out folder of a run.")
        text = read_whole(self.config)
        try:
            config: dict[str, Any] = json.loads(text)
            newer = config["format_version"] > max(FORMAT_VERSION, FM_FORMAT_VERSION)
            if not newer and not all(isinstance(config[key], dict) for key in ("command", "task")):
                raise TypeError
        except (ValueError, KeyError, TypeError):
            raise UsageError(f"{self.config} is damaged, or is not a looseknit run's.") from None
        if newer:
            raise UsageError(f"{self.config} is from a later looseknit. Upgrade to read it.")
        return config

    @property
    def _identity(self) -> Path:
        return self.path / "identity.json"


def _log(path: Path, data: bytes, opening: bytes = b"") -> None:
    if is_remote(path):
        outbox.post(path, outbox.Addition(path, bytearray(data), opening))
        return
    try:
        with explained(path, "written"):
            path.parent.mkdir(exist_ok=True)
            append(path, data if path.exists() else opening + data)
    except UsageError as error:  # a full disk may have room again by the end
        log.warning("%s", error)


def _as_lines(*entries: dict[str, Any]) -> bytes:
    return "".join(f"{json.dumps(without_secrets(entry))}\n" for entry in entries).encode()


def _is_later(line: bytes, epoch: int, step: int) -> bool:
    if not line.endswith(b"\n"):  # cut short by a kill or a full disk
        return True
    try:
        figures = json.loads(line)
        if line.startswith(b'{"step"') and "time" in figures and "epoch" not in figures:
            return float(figures["step"]) > step
        return float(figures.get("epoch", figures.get("round"))) > epoch
    except (ValueError, AttributeError, TypeError):  # the user's script may write here too
        return line.startswith((b'{"epoch"', b'{"round"'))


def _write_json(path: Path, value: dict[str, Any]) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
