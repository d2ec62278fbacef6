"""What a solver is given, and what it must do."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from looseknit.fm.data.dataset import Dataset
from looseknit.fm.data.tally import RowTally
from looseknit.fm.engine import Engine
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.gradients import Objective
from looseknit.fm.kernels.updates import Parameters
from looseknit.fm.recipe import Recipe

Pause = Callable[[float], None]
"""All workers call it at once, where the state may be saved, with the share of the epoch done."""


@dataclass(frozen=True)
class Problem:
    engine: Engine
    data: Dataset
    rows: RowTally
    """Of all workers' training rows."""
    recipe: Recipe
    objective: Objective
    anchor: Parameters | None = None
    """For a batch solver that lacks some of the rows that the model has learnt from."""

    def with_weights_over(self, unit: float) -> "Problem":
        """This changes the rows in `data`."""
        self.data.divide_weights(unit)
        return replace(self, rows=self.rows.with_weights_over(unit))


class Outcome(NamedTuple):
    """Of an epoch, over all workers."""

    mean_loss: float
    objective: float
    """The summed loss, with any penalty that the solver counts."""
    is_stuck: bool = False
    """No later epoch could do better."""


class Solver:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._recipe = problem, problem.recipe
        self._engine, self._team = problem.engine, problem.engine.team
        self._model = problem.engine.model

    def epoch(self, number: int, pause: Pause) -> Outcome:
        """`number` counts from 0, over this run and those that it continues."""
        raise NotImplementedError

    def state(self) -> dict[str, Array]:
        """What this worker needs beside the model, to go on exactly. It can go on without."""
        raise NotImplementedError

    def restore(self, state: dict[str, Array]) -> None:
        raise NotImplementedError
