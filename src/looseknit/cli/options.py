"""The groups of options that commands share."""

from typing import Annotated

from cyclopts import CycloptsError, Group, Parameter
from pydantic import ValidationError

from looseknit.launching.settings import LaunchSettings
from looseknit.tasks.image.settings import ImageSettings
from looseknit.training.settings import (
    FaultSettings,
    LoopSettings,
    MachineSettings,
    StrategySettings,
)


def _options(title: str, lists: bool = False) -> Parameter:
    return Parameter(name="*", group=Group.create_ordered(title), consume_multiple=lists)


LaunchOptions = Annotated[LaunchSettings, _options("Workers")]
ImageOptions = Annotated[ImageSettings, _options("Images")]
LoopOptions = Annotated[LoopSettings, _options("Training", lists=True)]
StrategyOptions = Annotated[StrategySettings, _options("Strategy")]
FaultOptions = Annotated[FaultSettings, _options("Faults")]
MachineOptions = Annotated[MachineSettings, _options("This machine")]


def explain(error: CycloptsError) -> str:
    cause = error.__cause__
    if isinstance(cause, ValidationError):
        first = cause.errors()[0]
        return f"--{str(first['loc'][0]).replace('_', '-')} is {first['input']}. {first['msg']}."
    return str(error)
