"""The options that commands of every kind take."""

from dataclasses import dataclass
from typing import Annotated

from cyclopts import CycloptsError, Group, Parameter
from pydantic import BaseModel, ValidationError

from looseknit.cluster.fault_settings import FaultSettings
from looseknit.errors import UsageError, option
from looseknit.launching.settings import LaunchSettings
from looseknit.runs.folder import RunFolder
from looseknit.settings import complaint


def group(
    title: str, lists: bool = False, negatives: bool = False, last: bool = False
) -> Parameter:
    panel, negative = Group.create_ordered(title, sort_key=last), None if negatives else ()
    return Parameter(name="*", group=panel, consume_multiple=lists, negative=negative)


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
LaunchOptions = Annotated[LaunchSettings, group("Workers", last=True)]
FaultOptions = Annotated[FaultSettings, group("Faults", last=True)]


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
