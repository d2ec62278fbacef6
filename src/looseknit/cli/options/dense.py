"""The options of image, text, lm, table, tracks and a user's own task."""

from typing import Annotated

from looseknit.cli.options.shared import group
from looseknit.tasks.image.settings import ImageSettings
from looseknit.tasks.lm.settings import LmSettings, Sampling
from looseknit.tasks.settings import ReadingSettings
from looseknit.tasks.table.settings import TableSettings
from looseknit.tasks.text.settings import TextSettings
from looseknit.tasks.tracks.settings import TrackOutput, TrackSettings
from looseknit.training.settings import LoopSettings, MachineSettings, StrategySettings

ImageOptions = Annotated[ImageSettings, group("Images")]
TextOptions = Annotated[TextSettings, group("Text", lists=True)]
LmOptions = Annotated[LmSettings, group("Language model", lists=True)]
SamplingOptions = Annotated[Sampling, group("Sampling")]
TableOptions = Annotated[TableSettings, group("Table", lists=True)]
TrackOptions = Annotated[TrackSettings, group("Tracks", lists=True)]
LoopOptions = Annotated[LoopSettings, group("Training", lists=True)]
StrategyOptions = Annotated[StrategySettings, group("Strategy")]
ReadingOptions = Annotated[ReadingSettings, group("Tables, text and tracks", lists=True)]
TrackOutputOptions = Annotated[TrackOutput, group("Forecasts")]
MachineOptions = Annotated[MachineSettings, group("This machine")]
