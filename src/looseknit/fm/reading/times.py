"""A time's features: its hour, its day of the week, and its period."""

from typing import Any

import numpy as np

from looseknit.fm.kernels.compiling import Array
from looseknit.fm.reading.cell_kernels import ids_of_levels
from looseknit.fm.reading.schema import Cycle, TimeColumn

DAY = 86400
CYCLES: dict[Cycle, tuple[int, int]] = {"hour": (3600, 24), "weekday": (DAY, 7)}
"""The seconds in a step, and the steps in a turn."""
A_TIME = "a time, such as 2026-01-31T09:30:00 or seconds since 1970"


def steps_of(seconds: Any, cycle: Cycle) -> Any:
    """Counted from a Monday's start. It takes one number, or an array."""
    return (seconds + 3 * DAY) // CYCLES[cycle][0]


class TimeFeatures:
    def __init__(self, name: str, column: TimeColumn) -> None:
        self.digits, self._edges = column.digits, np.array(column.edges)
        self._cycles = {
            cycle: ids_of_levels(f"{name}#{cycle}", CYCLES[cycle][1]) for cycle in column.cycles
        }
        self._periods = ids_of_levels(f"{name}#", len(column.edges) + 1)

    def ids(self, seconds: Array) -> list[Array]:
        """An array for each feature."""
        found = [
            ids[steps_of(seconds, cycle).astype(np.int64) % len(ids)]
            for cycle, ids in self._cycles.items()
        ]
        if len(self._edges):
            found.append(self._periods[self._edges.searchsorted(seconds, side="right")])
        return found
