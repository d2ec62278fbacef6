"""The options of factorization machines."""

from typing import Annotated

from looseknit.cli.options.shared import group
from looseknit.fm.settings import (
    ColumnSettings,
    InputSettings,
    LearningSettings,
    ResourceSettings,
    ThreadSettings,
)

InputOptions = Annotated[InputSettings, group("Sparse input")]
ColumnOptions = Annotated[ColumnSettings, group("Tables", lists=True)]
LearningOptions = Annotated[LearningSettings, group("Training", negatives=True)]
ResourceOptions = Annotated[ResourceSettings, group("Resources for fm")]
ThreadOptions = Annotated[ThreadSettings, group("Resources for fm")]
