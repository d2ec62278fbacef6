"""Python's values as the cells that a file would hold. A value that no cell held is refused."""

import datetime
import decimal
import enum
import math
import uuid
from typing import Any

import numpy as np

from looseknit.errors import UsageError, quoted
from looseknit.fm.reading.cell_kernels import LONGEST_INTEGER
from looseknit.fm.reading.lists import values_in
from looseknit.fm.reading.schema import Columns

_GAPS = ("NoneType", "NAType", "NaTType", "MaskedConstant")  # pandas' and NumPy's, by name
_PLURALS = {"integer": "integers", "fraction": "fractions", "boolean": "booleans", "text": "text"}
_PLURALS |= {"padded": "integers with zeros in front", "rounded": "very large floats"}


def is_gap(value: Any) -> bool:
    return type(value).__name__ in _GAPS or (np.isscalar(value) and value != value)


class CellWriter:
    """For one column."""

    def __init__(self, name: str, columns: Columns) -> None:
        self._name, self._separator = name, columns.multi_valued.get(name, "|")
        self._is_amount = name in columns.numeric or name in columns.times
        self.kinds: set[str] = set(columns.kinds.get(name, ()))
        self._held = " and ".join(_PLURALS[kind] for kind in columns.kinds.get(name, ()))
        self._is_padded = "padded" in self.kinds
        self._lengths = columns.integer_lengths.get(name, [])
        if self._is_amount:
            self.kinds |= {"integer", "fraction", *["time", "date"] * (name in columns.times)}
            self._held = "times" if name in columns.times else "numbers"
        elif not self.kinds:  # no cell was seen, or the run is from before kinds were stored
            self.kinds, self._held = (
                {"integer", "fraction", "boolean", "time", "date"},
                "single values",
            )
        elif "text" in self.kinds:
            self.kinds.add("date")
        self.takes_any_integer = "integer" in self.kinds and not self._is_padded

    def cell(self, value: Any) -> str:
        if type(value) is str:
            return value
        if type(value) is int and self.takes_any_integer:
            return str(value)
        text, kind = self._written(value)
        if kind == "integer" and self._may_have_lost_zeros(text):
            raise self._refusal(value, f"training had {_PLURALS['padded']} there. Give it as text")
        if kind and kind not in self.kinds:
            raise self._refusal(value, f"training had {self._held} there")
        return text

    def values(self, value: Any) -> list[str]:
        """Of a cell that may have several."""
        if isinstance(value, list | tuple | set | frozenset) or getattr(value, "ndim", 0) == 1:
            return list(map(self.cell, value))
        return values_in(self.cell(value), self._separator)

    def _may_have_lost_zeros(self, integer: str) -> bool:
        """Beside 0123 and 4567, training would have had 83 as 0083."""
        length = min(len(integer), LONGEST_INTEGER)
        return self._is_padded and integer[0] != "-" and length not in self._lengths

    def _written(self, value: Any) -> tuple[str, str | None]:
        """With its kind, or None if any column takes it."""
        if isinstance(value, enum.Enum):
            return self._written(value.value)
        if isinstance(value, str | uuid.UUID):
            return str(value), None
        if isinstance(value, bool | np.bool_):
            return str(value), "boolean"
        if isinstance(value, int | np.integer) and not isinstance(value, np.timedelta64):
            return str(int(value)), "integer"
        if isinstance(value, float | np.floating | decimal.Decimal):
            return self._real(value)
        if is_gap(value):
            return "", None
        if isinstance(value, bytes | bytearray | memoryview):
            if (text := str(value, errors="surrogateescape")).strip().isprintable():
                return text, None
            raise self._refusal(value, "it is not UTF-8 text")
        if isinstance(value, np.datetime64):
            return str(value), "time"
        if isinstance(value, datetime.date):
            return str(value), "time" if isinstance(value, datetime.datetime) else "date"
        if hasattr(value, "as_py"):  # Arrow's scalars
            return self._written(value.as_py())
        if getattr(value, "ndim", None) == 0 and not isinstance(value, np.generic):
            return self._written(np.asarray(value)[()])
        if isinstance(value, list | tuple | set) or hasattr(value, "ndim"):
            raise self._refusal(value, "it takes one value. To score many, give them as candidates")
        return "", "other"

    def _real(self, value: Any) -> tuple[str, str | None]:
        if math.isnan(value):
            return "", None
        if self._is_amount and not (abs(value) < 1e15 and value == int(value)):
            return str(value), None
        if math.isinf(value):
            if "text" in self.kinds and self.kinds & {"integer", "fraction"}:
                return str(value), None
            raise self._refusal(value, "it is not finite")
        if value != int(value):
            return str(value), "fraction"
        exact = isinstance(value, decimal.Decimal) or abs(np.spacing(value)) <= 1
        if not exact and not self._is_amount:
            if "rounded" not in self.kinds:
                raise self._refusal(value, "it is too large to hold an id exactly. Give int or str")
            return str(float(value) if "fraction" in self.kinds else int(value)), None
        is_fraction = "fraction" in self.kinds and not self._is_padded
        return str(int(value)), None if is_fraction else "integer"

    def _refusal(self, value: Any, cause: str) -> UsageError:
        given = f"{quoted(str(value))}, of type {type(value).__name__}"
        return UsageError(f"Column {quoted(self._name)} was given {given}, but {cause}.")
