"""The options of federations."""

from typing import Annotated

from looseknit.cli.options.shared import group
from looseknit.federated import settings as fed
from looseknit.tasks.settings import TaskSettings
from looseknit.training.settings import StepSettings

SplitOptions = Annotated[fed.SplitSettings, group("Clients")]
ListenOptions = Annotated[fed.ListenSettings, group("Listening")]
WaitOptions = Annotated[fed.WaitSettings, group("Waiting for clients")]
RoundOptions = Annotated[fed.RoundSettings, group("Rounds")]
TaskOptions = Annotated[TaskSettings, group("The task", lists=True)]
SampleOptions = Annotated[fed.SampleSettings, group("A table")]
ScoreOptions = Annotated[fed.ScoreSettings, group("Scores")]
StepOptions = Annotated[StepSettings, group("Training", lists=True)]
PrivacyOptions = Annotated[fed.PrivacySettings, group("Privacy", negatives=True)]
PoolOptions = Annotated[fed.PoolSettings, group("Cores")]
DeviceOptions = Annotated[fed.DeviceSettings, group("This machine")]
SiteOptions = Annotated[fed.SiteSettings, group("This site")]
