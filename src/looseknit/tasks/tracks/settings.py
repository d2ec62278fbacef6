"""The tracks task's options, and what a run remembers of its tracks. Imports no torch."""

from typing import Annotated, Literal

from pydantic import Field

from looseknit.settings import Settings

Distance = Annotated[float, Field(gt=1e-12, lt=1e12)]
Model = Literal["attention", "pooling", "naive", "constant-velocity"]

MOST_POINTS = 256


class TrackReading(Settings):
    columns: list[str] | None = None
    """For tracks: the frame, id, x and y, by name or by position from 1. Default: by the header."""
    label: str | None = None
    """The column of classes. Default: the one named label, class or the like."""
    ignore: list[str] | None = None
    """Columns to pass over."""
    frame_step: int | None = Field(None, ge=1, le=1 << 40)
    """For tracks: frames between points. Default: training's, or else the file's own."""
    min_agents: int | None = Field(None, ge=1)
    """For tracks: a window counts if so many agents are there throughout. Default: 1."""


class TrackSettings(TrackReading):
    model: str | None = None
    """attention; pooling or naive, which are GRUs; or constant-velocity. Default: attention."""
    per_class: bool | None = None
    """For tracks: a model for each class, in place of one that is told the class."""
    labels: str | None = None
    """A file that lists the classes, one a line. Default: those in the data."""
    observe: int | None = Field(None, ge=2, le=MOST_POINTS)
    """For tracks: the points that a forecast starts from. Default: 8."""
    horizon: int | None = Field(None, ge=1, le=MOST_POINTS)
    """For tracks: the points to forecast. Default: 12."""
    scale: Distance | None = None
    """For tracks: a usual distance between two points. Default: measured from the data."""
    init_from: str | None = None
    """For tracks: start from this run, or from a GRU's .npz file."""


class TrackOutput(Settings):
    plot: str | None = None
    """A picture to draw, such as tracks.png: past, forecast and, for evaluate, truth."""
    collision_distance: Distance | None = None
    """For evaluate: a forecast collides if it comes this near another agent. Default: scale / 2."""
    alternatives: int | None = Field(None, ge=0)
    """For predict: write only so many of the likeliest, beside the best guess. Default: all."""


class TrackSpec(Settings):
    name: Literal["tracks"] = "tracks"
    model: Model = "attention"
    per_class: bool = False
    classes: list[str] = Field([], max_length=256)
    """The commonest first."""
    observe: int = Field(8, ge=2, le=MOST_POINTS)
    horizon: int = Field(12, ge=1, le=MOST_POINTS)
    scale: Distance = 1.0
    frame_step: int | None = Field(None, ge=1, le=1 << 40)
    """At which `scale` was measured, if it was. The first release did not record it."""
    pace_range: float = Field(10.0, gt=1)
    """A scene whose usual step is so many times more or less than `scale` is brought to it."""
    reading: TrackReading = TrackReading()
    hidden: int = Field(128, ge=1, le=2048)
    embedding: int = Field(64, ge=1, le=2048)
    grid: int = Field(4, ge=1, le=32)
    """Cells along a side."""
