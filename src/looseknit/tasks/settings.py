"""The options of all dense tasks, for commands that take any of them. Imports no torch."""

from typing import Any

from pydantic import Field, ValidationError

from looseknit.errors import UsageError, option, unknown_name
from looseknit.tasks.image.settings import Augment, ImageSettings
from looseknit.tasks.text.settings import TextColumns, TextSettings, Truncation
from looseknit.tasks.tracks.settings import TrackReading, TrackSettings

BUILT_IN = ("image", "text", "tracks")

_OPTIONS = {
    "image": {*ImageSettings.model_fields, "labels"},
    "text": {*TextSettings.model_fields, "server_truncation"},
    "tracks": set(TrackSettings.model_fields),
    "own": set(),
}


class ReadingSettings(TextColumns, TrackReading):
    """For files that are laid out otherwise than the run's first were."""


class TaskSettings(TextSettings, TrackSettings):
    model: str | None = None
    """As for `train image`, `train text` or `train tracks`."""
    server_truncation: Truncation | None = None
    """For the server's own text. Default: head."""
    image_size: int | None = Field(None, ge=4, le=2048)
    """For images: the side of the square that they are brought to."""
    augment: Augment | None = None
    """For images."""

    def only_for(self, kind: str) -> dict[str, Any]:
        """Those that were given. Another task's are refused."""
        given = self.model_dump(exclude_none=True)
        for name in sorted(given.keys() - _OPTIONS[kind]):
            raise UsageError(f"{option(name)} has no effect on this task.")
        if kind == "image":
            try:
                ImageSettings.model_validate({"model": self.model})
            except ValidationError as error:
                raise UsageError(f"--model is {self.model}. {error.errors()[0]['msg']}.") from None
        return given


def kind_of(task: object) -> str:
    if not isinstance(task, str) or ".py" in task:
        return "own"
    if task not in BUILT_IN:
        raise unknown_name("task", task, [*BUILT_IN, "file.py:object"])
    return task
