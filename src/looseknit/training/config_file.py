"""Settings from a TOML file, whose keys are the options' names."""

import logging
import tomllib
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from looseknit.errors import UsageError, suggestion, unknown_name
from looseknit.files.paths import reading
from looseknit.settings import complaint

log = logging.getLogger(__name__)

Kind = TypeVar("Kind", bound=BaseModel)

_MOST_BYTES = 1 << 20
_COMMAND_LINE_ONLY = (
    *("out", "val", "init_from", "overwrite", "json", "tensorboard"),
    *("workers", "coordinator", "invite", "hosts", "join", "max_restarts", "min_workers"),
)


class ConfigFile:
    def __init__(
        self,
        name: str | None,
        kinds: Sequence[type[BaseModel]],
        idle: Sequence[type[BaseModel]] = (),
    ) -> None:
        """`name` is a path, or a recipe that comes with looseknit.

        Settings of the `idle` kinds belong to a command that may share the file.
        """
        self._name, self._values = name, dict[str, Any]()
        known = [key for kind in kinds for key in kind.model_fields]
        passed_over = []
        for written, value in _read(_locate(name)).items() if name else ():
            key = written.lower().replace("-", "_")
            if isinstance(value, dict):
                raise UsageError(f"{name}: remove [{written}]. Settings stand in no section.")
            if key in _COMMAND_LINE_ONLY:
                option = f"--{key.replace('_', '-')}"
                raise UsageError(
                    f"{name}: remove {written}, and give {option} on the command line."
                )
            if key not in known and any(key in kind.model_fields for kind in idle):
                passed_over.append(key)
                continue
            if key not in known:
                raise UsageError(f"{name}: {unknown_name('setting', key, known)}")
            if key in self._values:
                raise UsageError(f"{name}: {key} is set twice. Keep one.")
            self._values[key] = value
        if passed_over:
            log.warning("%s: this command has no use for %s.", name, ", ".join(passed_over))

    def under(self, given: Kind) -> Kind:
        """The file's settings of this kind, with those that the user gave on top."""
        try:
            return over(self._values, given)
        except ValidationError as error:
            raise UsageError(f"{self._name}: {complaint(error)}") from None


def over(values: Mapping[str, Any], given: Kind) -> Kind:
    """`given`, with those of `values` that are of its kind wherever it is silent."""
    kind = type(given)
    ours = {key: value for key, value in values.items() if key in kind.model_fields}
    return kind.model_validate(ours | given.model_dump(exclude_unset=True))


def _locate(name: str) -> Path:
    folder = Path(str(resources.files("looseknit") / "recipes"))
    recipes = {path.stem: path for path in folder.glob("*.toml")}
    if Path(name).is_file():
        return Path(name)
    if name.removesuffix(".toml") in recipes:
        return recipes[name.removesuffix(".toml")]
    problem = f"--config {name} is neither a file nor a recipe ({', '.join(recipes)})."
    raise UsageError(problem + suggestion(name, recipes))


def _read(path: Path) -> dict[str, Any]:
    with reading(path) as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise UsageError(f"{path} is over 1 MB, too large for a config file.")
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
