"""The options of all dense tasks, for commands that take any of them. Imports no torch."""

from typing import Any

from pydantic import Field, ValidationError

from looseknit.errors import UsageError, option, unknown_name
from looseknit.settings import Settings, complaint
from looseknit.tasks.image.settings import Augment, ImageSettings
from looseknit.tasks.lm.settings import LmSettings
from looseknit.tasks.table.settings import TableReading, TableSettings
from looseknit.tasks.text.settings import TextColumns, TextSettings, Truncation
from looseknit.tasks.tracks.settings import TrackReading, TrackSettings

BUILT_IN = ("image", "text", "lm", "table", "tracks")

_OPTIONS = {
    "image": {*ImageSettings.model_fields, "labels"},
    "text": {*TextSettings.model_fields, "server_truncation"},
    "lm": set(LmSettings.model_fields),
    "table": set(TableSettings.model_fields),
    "tracks": set(TrackSettings.model_fields),
    "own": set(),
}
_STRICTER: dict[str, type[Settings]] = {"image": ImageSettings, "lm": LmSettings}


class ReadingSettings(TextColumns, TableReading, TrackReading):
    """For files that are laid out otherwise than the run's first were."""


class TaskSettings(TextSettings, LmSettings, TableSettings, TrackSettings):
    model: str | None = None
    """The model to train. `train TASK --help` lists those of each task."""
    vocab: str | None = None
    """For text and lm: a vocabulary's file, as for `train text` or `train lm`."""
    vocab_size: int | None = Field(None, ge=16, le=1 << 20)
    """For text and lm from scratch: the size of the vocabulary."""
    server_truncation: Truncation | None = None
    """As --truncation, for the server's own text. Default: as in scoring."""
    image_size: int | None = Field(None, ge=4, le=2048)
    """For images: the side of the square that they are brought to."""
    augment: Augment | None = None
    """For images: random changes to make in training."""
    white_level: float | None = Field(None, gt=0, lt=1e30)
    """For images of over 8 bits: the value that is white, such as 4095."""

    def only_for(self, kind: str) -> dict[str, Any]:
        """Those that were given. Another task's are refused."""
        given = self.model_dump(exclude_none=True)
        for name in sorted(given.keys() - _OPTIONS[kind]):
            raise UsageError(f"{option(name)} has no effect on this task.")
        if stricter := _STRICTER.get(kind):
            try:
                stricter.model_validate(self.model_dump(include=given.keys() - {"labels"}))
            except ValidationError as error:
                raise UsageError(complaint(error, option)) from None
        return given


def kind_of(task: object) -> str:
    if not isinstance(task, str) or ".py" in task:
        return "own"
    if task not in BUILT_IN:
        raise unknown_name("task", task, [*BUILT_IN, "file.py:object"])
    return task
