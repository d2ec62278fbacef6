"""Telling the row of totals that ends a spreadsheet from a row of data."""

import math
import re
from typing import Any

import numpy as np

_WORD = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


def holds_totals(columns: list[Any], row: int, decimal_comma: bool, partial: bool) -> bool:
    """The word is not enough, as it may be a brand. If `partial`, earlier rows are not here."""
    if not _WORD.fullmatch(columns[0][row].as_py().strip()):
        return False
    for column in columns[1:]:
        *above, own = (_number(cell, decimal_comma) for cell in column[: row + 1].to_pylist())
        if partial and own > sum(above) >= 0:
            return True
        if own and np.count_nonzero(above) > 1 and math.isclose(own, sum(above), rel_tol=1e-3):
            return True
    return False


def _number(cell: str, decimal_comma: bool) -> float:
    try:
        number = float(cell.replace(",", "." if decimal_comma else ""))
    except ValueError:
        return 0.0
    return number if math.isfinite(number) else 0.0
