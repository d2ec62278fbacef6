"""What a run keeps. Copied alone to another machine, the folder predicts."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from looseknit.errors import UsageError
from looseknit.files.paths import reading, replacing

FORMAT_VERSION = 1


@dataclass(frozen=True)
class RunFolder:
    path: Path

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
    def summary(self) -> Path:
        return self.path / "summary.json"

    def require_free(self, command: dict[str, Any]) -> None:
        """Refuse to replace anything but an unfinished run of the same command, or an empty one."""
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"--out {self.path} is a file. Name a folder.")
        if any(file.exists() for file in self._files()) and not self._is_abandoned(command):
            raise UsageError(
                f"{self.path} already holds a run. Choose another --out, or add --overwrite."
            )

    def begin(self, command: dict[str, Any], task: dict[str, Any]) -> None:
        # The model goes first, so that it never stands beside another run's config.
        for file in self._files():
            if file.is_file():
                file.unlink()
        _write_json(
            self.config, {"format_version": FORMAT_VERSION, "command": command, "task": task}
        )

    def record(self, metrics: dict[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics) + "\n")

    def finish(self, model: bytes, summary: dict[str, Any]) -> None:
        with replacing(self.model) as draft:
            draft.write_bytes(model)
        _write_json(self.summary, summary)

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
        return self.model, self.summary, self.metrics, self.config

    def _is_abandoned(self, command: dict[str, Any]) -> bool:
        if self.model.exists():
            return False
        try:
            same = self.read_config()["command"] == command
        except UsageError:
            return False
        return same or not self.metrics.exists()


def _write_json(path: Path, value: dict[str, Any]) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
