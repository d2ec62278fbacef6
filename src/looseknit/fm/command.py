"""What makes a run of `train fm` this run and no other, and what its folder says of the model."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from looseknit.errors import UsageError, option
from looseknit.fm.reading.schema import Schema
from looseknit.fm.settings import ColumnSettings, InputSettings, LearningSettings, Loss
from looseknit.runs.folder import RunFolder


class Command(BaseModel):
    task: Literal["fm"] = "fm"
    data: list[str]
    val: list[str] = []
    init_from: str | None = None
    input: InputSettings = InputSettings()
    columns: ColumnSettings = ColumnSettings()
    learning: LearningSettings = LearningSettings()
    difacto: dict[str, Any] | None = None
    """Parts of the `Recipe` that `looseknit difacto` sets."""

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


class Spec(BaseModel):
    """All that prediction needs beside the weights."""

    model_config = ConfigDict(frozen=True)

    name: Literal["fm"] = "fm"
    loss: Loss
    dim: int = Field(ge=0, le=4096)
    input: Schema


def is_fm(config: dict[str, Any]) -> bool:
    return bool(config["task"].get("name") == "fm")


def read_run(folder: RunFolder) -> tuple[Command, Spec]:
    if not is_fm(config := folder.read_config()):
        raise UsageError(f"{folder.path} is not a run of `looseknit train fm`.")
    try:
        return Command.model_validate(config["command"]), Spec.model_validate(config["task"])
    except ValidationError as error:
        raise UsageError(f"{folder.config} is damaged at {error.errors()[0]['loc']}.") from None


def continuing(command: Command, folder: RunFolder) -> Command:
    """With the options of the run in `folder`, wherever `command` is silent.

    The columns' roles carry over in the `Spec`.
    """
    earlier, spec = read_run(folder)
    given = command.learning.model_dump(exclude_unset=True, exclude_none=True)
    kept = earlier.learning.model_dump(exclude_none=True, exclude={"epochs"})
    if given.get("solver", kept["solver"]) != kept["solver"]:
        kept = {name: kept[name] for name in ("seed", "val_share", "intercept") if name in kept}
    if command.val:
        kept.pop("val_share", None)
    if given.get("solver") == "bcd":
        given.setdefault("dim", 0)
    fixed = {"dim": spec.dim, "loss": spec.loss}
    for name, value in given.items():
        if fixed.get(name, value) != value:
            raise UsageError(
                f"A model that is trained further keeps the {option(name)} that it had in "
                f"{folder.path}. Leave it out."
            )
    learning = LearningSettings(**kept | given | {"dim": spec.dim, "loss": spec.loss})
    return command.model_copy(update={"learning": learning})
