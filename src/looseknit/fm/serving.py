"""A model, whole in this process, that scores one raw row at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from looseknit.errors import UsageError
from looseknit.fm.command import read_run
from looseknit.fm.engine import Engine
from looseknit.fm.model import Model
from looseknit.fm.reading.one_row import row_reader
from looseknit.fm.scores import probabilities
from looseknit.fm.settings import InputSettings
from looseknit.fm.trained import TrainedMachine, load_weights
from looseknit.runs.folder import RunFolder


class Server:
    def __init__(self, folder: RunFolder) -> None:
        self._spec = read_run(folder)[1]
        self._engine, self._read = Engine(Model(self._spec.dim), 1), row_reader(self._spec.input)
        load_weights(folder, self._engine)

    def score_row(self, row: Any) -> float:
        margin = self._engine.margins(self._engine.with_keys(self._read(row))).astype(np.float64)
        if not math.isfinite(margin[0]):
            raise UsageError("The row has values too large to score.")
        return float((probabilities(margin) if self._spec.loss == "logistic" else margin)[0])

    def predict_in_memory(self, rows: Sequence[Any]) -> Iterator[dict[str, Any]]:
        return ({"prediction": self.score_row(row)} for row in rows)

    def predict(self, data: Sequence[str]) -> Iterator[dict[str, Any]]:
        parts: Any = TrainedMachine(self._spec, self._engine, InputSettings()).predict(
            data, keep=[]
        )
        return ({"prediction": float(cell)} for (cells,) in parts for cell in cells)
