"""What every group of settings has in common."""

import re
from collections.abc import Callable

from pydantic import BaseModel, ConfigDict, ValidationError

from looseknit.errors import suggestion


class Settings(BaseModel):
    """A field's docstring is its option's help.

    Where None stands for a value, the docstring ends in "Default: ...". Defaults that differ from
    command to command are in `cli/options/defaults.py`.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True
    )


def complaint(error: ValidationError, spell: Callable[[str], str] = str) -> str:
    """The first wrong setting, its value, and what it should be."""
    first = error.errors()[0]
    remedy = first["msg"].removeprefix("Value error, ")
    choices = re.findall(r"'([^']+)'", remedy) if first["type"] == "literal_error" else []
    hint = suggestion(str(first["input"]), choices)
    value = first["input"] if str(first["input"]).strip() else "empty"
    return f"{spell(str(first['loc'][0]))} is {value}. {remedy}.{hint}"
