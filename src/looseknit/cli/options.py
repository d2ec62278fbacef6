"""The groups of options that commands share."""

from dataclasses import dataclass
from typing import Annotated

from cyclopts import CycloptsError, Group, Parameter
from pydantic import BaseModel, ValidationError

from looseknit.cluster.fault_settings import FaultSettings
from looseknit.errors import UsageError, option
from looseknit.federated import settings as fed
from looseknit.fm.settings import (
    ColumnSettings,
    InputSettings,
    LearningSettings,
    ResourceSettings,
    ThreadSettings,
)
from looseknit.launching.settings import LaunchSettings
from looseknit.runs.folder import RunFolder
from looseknit.settings import complaint
from looseknit.tasks.image.settings import ImageSettings
from looseknit.tasks.settings import ReadingSettings, TaskSettings
from looseknit.tasks.text.settings import TextSettings
from looseknit.tasks.tracks.settings import TrackOutput, TrackSettings
from looseknit.training.settings import (
    LoopSettings,
    MachineSettings,
    StepSettings,
    StrategySettings,
)


def _options(title: str, lists: bool = False, negatives: bool = False) -> Parameter:
    group, negative = Group.create_ordered(title), None if negatives else ()
    return Parameter(name="*", group=group, consume_multiple=lists, negative=negative)


@dataclass(frozen=True, kw_only=True)
class Outputs:
    json: bool = False
    """Print the summary as one JSON object."""
    tensorboard: bool = False
    """Also log the metrics for TensorBoard, in the run folder."""


@dataclass(frozen=True, kw_only=True)
class NewRun(Outputs):
    out: str
    """The run folder to write."""
    config: str | None = None
    """A TOML file of the options below, or a recipe: imagenet or albert. Options given here win."""
    overwrite: bool = False
    """Replace the run that is in --out."""

    def folder(self) -> RunFolder:
        return RunFolder.at(self.out, tensorboard=self.tensorboard)


OutputOptions = Annotated[Outputs, Parameter(name="*")]
RunOptions = Annotated[NewRun, Parameter(name="*")]
LaunchOptions = Annotated[LaunchSettings, _options("Workers")]
ImageOptions = Annotated[ImageSettings, _options("Images")]
LoopOptions = Annotated[LoopSettings, _options("Training", lists=True)]
StrategyOptions = Annotated[StrategySettings, _options("Strategy")]
FaultOptions = Annotated[FaultSettings, _options("Faults")]
MachineOptions = Annotated[MachineSettings, _options("This machine")]
TextOptions = Annotated[TextSettings, _options("Text", lists=True)]
TrackOptions = Annotated[TrackSettings, _options("Tracks", lists=True)]
ReadingOptions = Annotated[ReadingSettings, _options("Tables of text or tracks", lists=True)]
TrackOutputOptions = Annotated[TrackOutput, _options("Forecasts")]
SplitOptions = Annotated[fed.SplitSettings, _options("Clients")]
ListenOptions = Annotated[fed.ListenSettings, _options("Listening")]
WaitOptions = Annotated[fed.WaitSettings, _options("Waiting for clients")]
RoundOptions = Annotated[fed.RoundSettings, _options("Rounds")]
TaskOptions = Annotated[TaskSettings, _options("The task", lists=True)]
StepOptions = Annotated[StepSettings, _options("Training", lists=True)]
PrivacyOptions = Annotated[fed.PrivacySettings, _options("Privacy")]
PoolOptions = Annotated[fed.PoolSettings, _options("Cores")]
DeviceOptions = Annotated[fed.DeviceSettings, _options("This machine")]
SiteOptions = Annotated[fed.SiteSettings, _options("This site")]
InputOptions = Annotated[InputSettings, _options("Sparse input")]
ColumnOptions = Annotated[ColumnSettings, _options("Tables", lists=True)]
LearningOptions = Annotated[LearningSettings, _options("Training", negatives=True)]
ResourceOptions = Annotated[ResourceSettings, _options("Resources for fm")]
ThreadOptions = Annotated[ThreadSettings, _options("Resources for fm")]


def refuse(run: object, is_fm: bool, *foreign: BaseModel) -> None:
    """One command serves every task's runs, and has options that only some of them take."""
    for name in (name for settings in foreign for name in settings.model_fields_set):
        raise unfit(name, run, is_fm)


def unfit(name: str, run: object, is_fm: bool) -> UsageError:
    kind = "an fm run, and {} is one" if is_fm else "{}: it is for fm runs"
    return UsageError(f"{option(name)} has no effect on {kind.format(run)}.")


def explain(error: CycloptsError) -> str:
    cause = error.__cause__
    return complaint(cause, option) if isinstance(cause, ValidationError) else str(error)
