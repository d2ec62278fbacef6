"""What a run keeps. Copied alone to another machine, the folder predicts."""

import json
import logging
import math
import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from looseknit.errors import UsageError, require_extra
from looseknit.files.paths import (
    append,
    explained,
    locate,
    reading,
    remove_folder,
    replacing,
    require_apart,
)
from looseknit.files.texts import read_lines
from looseknit.redaction import without_secrets
from looseknit.runs.checkpoints import Checkpoints

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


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

    def require_model(self) -> None:
        if not self.model.is_file():
            raise UsageError(f"{self.model} is missing: the run failed, or is still training.")

    def outside(self, name: str, data: Iterable[Path] = ()) -> Path:
        """The path of an output, which must replace neither the run's files nor that data."""
        require_apart(out := locate(name), [*self._files(), *data])
        return out

    def require_free(self, command: dict[str, Any]) -> None:
        """Refuse to replace anything but an unfinished run of the same command, or an empty one."""
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"--out {self.path} is a file. Name a folder.")
        if self.is_used() and not self.can_continue(command) and not self._is_empty_run():
            raise UsageError(
                f"{self.path} already holds a run. Choose another --out, or add --overwrite."
            )

    def is_used(self) -> bool:
        return any(file.exists() for file in self._files()) or bool(self._saved())

    def can_continue(self, command: dict[str, Any]) -> bool:
        """Whether it holds an unfinished run of that command."""
        return not self.model.exists() and self.is_of(command)

    def is_of(self, command: dict[str, Any]) -> bool:
        """The secrets of URLs are not stored, and may change from one start to the next."""
        return without_secrets(self.command()) == without_secrets(command)

    def command(self) -> dict[str, Any] | None:
        """Empty for a user's own loop, and None if there is no run here."""
        try:
            return dict(self.read_config()["command"])
        except UsageError:
            return None

    def begin(
        self,
        command: dict[str, Any],
        task: dict[str, Any],
        machine: dict[str, Any],
        files: dict[str, str] | None = None,
    ) -> None:
        """`files` are texts that prediction needs, by name."""
        # The model goes first, so that it never stands beside another run's config.
        for file in self._files():
            if file.is_file():
                file.unlink()
        for checkpoint in self._saved():
            remove_folder(checkpoint)
        for name, text in (files or {}).items():
            with replacing(self.path / name) as draft:
                draft.write_text(text, encoding="utf-8")
        self.write_config(command, task, machine)

    def write_config(
        self, command: dict[str, Any], task: dict[str, Any], machine: dict[str, Any]
    ) -> None:
        # The task is left whole: it names no files, and its classes may be URLs.
        command, machine = without_secrets(command), without_secrets(machine)
        facts = {"command": command, "task": task, "machine": machine}
        _write_json(self.config, {"format_version": FORMAT_VERSION} | facts)

    def record(self, metrics: dict[str, Any]) -> None:
        with _logging():
            append(self.metrics, _as_lines(metrics))
            if self.tensorboard:
                from looseknit.runs.tensorboard import add_scalars

                add_scalars(self.events, metrics)

    def note(self, *entries: dict[str, Any]) -> None:
        with _logging():
            append(self.activity, _as_lines(*entries))

    def rewind(self, epoch: int) -> None:
        """Keep the metrics up to that epoch or round: the later ones are to be trained again."""
        if self.metrics.is_file():
            lines = self.metrics.read_bytes().splitlines(keepends=True)
            kept = [line for line in lines if _epoch_of(line) <= epoch]
            if kept != lines:
                with replacing(self.metrics) as draft:
                    draft.write_bytes(b"".join(kept))

    def finish(self, model: Iterable[bytes | memoryview], summary: dict[str, Any]) -> None:
        _write_json(self.summary, summary)
        # Last, because it marks the run as finished.
        with replacing(self.model) as draft, draft.open("wb") as file:
            file.writelines(model)

    def read_text(self, name: str) -> str:
        return "\n".join(read_lines(self.path / name))

    def read_summary(self) -> dict[str, Any]:
        try:
            with reading(self.summary) as file:
                return dict(json.load(file))
        except (ValueError, TypeError):
            raise UsageError(f"{self.summary} is damaged.") from None

    def read_config(self) -> dict[str, Any]:
        if not self.config.is_file():
            raise UsageError(f"{self.path} has no config.json. Name the --out folder of a run.")
        try:
            with reading(self.config) as file:
                config: dict[str, Any] = json.load(file)
            newer = config["format_version"] > FORMAT_VERSION
            if not newer and not all(isinstance(config[key], dict) for key in ("command", "task")):
                raise TypeError
        except (ValueError, KeyError, TypeError):
            raise UsageError(f"{self.config} is damaged, or is not a looseknit run's.") from None
        if newer:
            raise UsageError(f"{self.config} is from a later looseknit. Upgrade to read it.")
        return config

    def _files(self) -> tuple[Path, ...]:
        return self.model, self.summary, self.metrics, self.activity, self.events, self.config

    def _saved(self) -> list[Path]:
        return list(Checkpoints(self.checkpoints).folders().values())

    def _is_empty_run(self) -> bool:
        worked = self.model.exists() or self.metrics.exists() or self._saved()
        return not worked and self.command() is not None


@contextmanager
def _logging() -> Iterator[None]:
    try:
        yield
    except UsageError as error:  # a full disk may have room again by the end
        log.warning("%s", error)


def _as_lines(*entries: dict[str, Any]) -> bytes:
    return "".join(f"{json.dumps(without_secrets(entry))}\n" for entry in entries).encode()


def _epoch_of(line: bytes) -> float:
    try:
        figures = json.loads(line)
        return (
            float(figures.get("epoch", figures.get("round"))) if line.endswith(b"\n") else math.inf
        )
    except (ValueError, AttributeError, TypeError):  # cut short by a kill or a full disk
        return math.inf


def _write_json(path: Path, value: dict[str, Any]) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
