"""Options by their names, from the command line, a config file or Python. Imports no torch."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from looseknit.errors import UsageError, option, unknown_name
from looseknit.federated.settings import (
    DeviceSettings,
    ListenSettings,
    PoolSettings,
    PrivacySettings,
    RoundSettings,
    SampleSettings,
    ScoreSettings,
    SplitSettings,
    WaitSettings,
)
from looseknit.settings import complaint
from looseknit.tasks.settings import TaskSettings
from looseknit.training.config_file import ConfigFile, over
from looseknit.training.settings import StepSettings

Mode = Literal["simulate", "serve"]
Settings = TypeVar("Settings", bound=BaseModel)
Kinds = Sequence[type[BaseModel]]

_OF_BOTH: Kinds = (TaskSettings, StepSettings, RoundSettings, PrivacySettings, SampleSettings)
OF_TRAINING: Kinds = (*_OF_BOTH, SplitSettings, ScoreSettings)
"""They make it this run and no other. The rest may change when it resumes."""

_SHARED: Kinds = (*_OF_BOTH, DeviceSettings)
_ONLY: dict[Mode, Kinds] = {
    "simulate": (SplitSettings, PoolSettings),
    "serve": (WaitSettings, ListenSettings, ScoreSettings),
}


class Options:
    def __init__(self, given: Mapping[str, Any], kinds: Kinds) -> None:
        known = [name for kind in kinds for name in kind.model_fields]
        for name in given.keys() - set(known):
            raise unknown_name("option", name, known)
        self._settings = {kind: _checked(kind, given) for kind in kinds}

    @staticmethod
    def of(mode: Mode, given: Mapping[str, Any], config: str | None) -> "Options":
        """One config file serves a simulation and its deployment."""
        kinds = [*_SHARED, *_ONLY[mode]]
        file = ConfigFile(config, kinds, idle=[k for only in _ONLY.values() for k in only])
        written = values_of(*(file.under(kind()) for kind in kinds))
        options = Options(written | dict(given), kinds)
        options._check()
        return options

    def __getitem__(self, kind: type[Settings]) -> Settings:
        """A kind that the command does not take has its defaults."""
        return self._settings.get(kind) or kind()  # type: ignore[return-value]

    def given(self, of_training: bool) -> dict[str, Any]:
        chosen = (s for kind, s in self._settings.items() if (kind in OF_TRAINING) == of_training)
        return values_of(*chosen)

    def _check(self) -> None:
        rounds, privacy = self[RoundSettings], self[PrivacySettings]
        for settings in (rounds, privacy, self[SplitSettings]):
            settings.check()
        if rounds.aggregate != "mean" and (privacy.secure or privacy.hides_clients):
            raise UsageError(
                f"--aggregate {rounds.aggregate} needs plain updates, so it goes with neither "
                "--secure nor differential privacy by client. Choose one."
            )
        if self[ScoreSettings].sum_scores and privacy.is_differential:
            raise UsageError("Exact scores would not be private. Leave --sum-scores out.")
        step = self[StepSettings]
        if privacy.dp_unit == "example" and (step.loss_scale or step.precision in ("bf16", "fp16")):
            raise UsageError("--dp-unit example takes neither mixed --precision nor --loss-scale.")
        if privacy.dp_unit == "example" and not rounds.local_epochs:
            raise UsageError("--dp-unit example has no effect with --local-epochs 0.")
        if privacy.hides_clients and self[WaitSettings].close_share < 1:
            raise UsageError(
                "Under differential privacy no client may take another's place. "
                "Leave --close-share out, and close rounds by --deadline."
            )


def values_of(*settings: BaseModel) -> dict[str, Any]:
    """Those that were set."""
    dumps = (one.model_dump(mode="json", exclude_unset=True, exclude_none=True) for one in settings)
    return {name: value for dump in dumps for name, value in dump.items()}


def _checked(kind: type[BaseModel], given: Mapping[str, Any]) -> BaseModel:
    try:
        return over(given, kind())
    except ValidationError as error:
        raise UsageError(complaint(error, option)) from None
