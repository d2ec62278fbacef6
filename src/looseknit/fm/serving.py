"""A model, whole in this process, that scores raw rows from memory."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from looseknit.errors import UsageError, quoted, suggestion
from looseknit.fm.command import read_run
from looseknit.fm.engine import Engine
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.model import Model
from looseknit.fm.reading.formats import CRITEO
from looseknit.fm.reading.one_row import TableRow, lines_as_rows, row_reader
from looseknit.fm.reading.schema import Columns
from looseknit.fm.rows import Rows, no_rows
from looseknit.fm.scores import probabilities
from looseknit.fm.settings import InputSettings
from looseknit.fm.trained import TrainedMachine, load_weights
from looseknit.runs.folder import RunFolder

_KEPT_READERS = 16


class Server:
    def __init__(self, folder: RunFolder) -> None:
        self._spec = read_run(folder)[1]
        self._engine, self._read = Engine(Model(self._spec.dim), 1), row_reader(self._spec.input)
        self._readers = functools.lru_cache(_KEPT_READERS)(self._new_readers)
        load_weights(folder, self._engine)

    def score_row(self, row: Any) -> float:
        margin = self._engine.margins(self._engine.with_keys(self._read(row))).astype(np.float64)
        if not math.isfinite(margin[0]):
            raise UsageError("The row has values too large to score.")
        return float((probabilities(margin) if self._spec.loss == "logistic" else margin)[0])

    def score_frame(self, given: Any) -> Array:
        from looseknit.fm.reading.frames import Frame

        if not (columns := self._spec.input.columns):
            raise UsageError(
                f"This model was trained on {self._spec.input.format}, which has no columns. "
                "Give predict a list of lines."
            )
        rows = self._readers(frozenset(columns.features))[1](Frame(given))
        return self._outputs(self._engine.margins(self._engine.with_keys(rows)))

    def score_candidates(self, row: Any, candidates: Any) -> Array:
        """The shared features are read and summed once: f(a + b) = f(a) + f(b) - f(0) + the dot
        product of the two sums of factors."""
        schema = self._spec.input
        if schema.columns:
            both = self._table_parts(row, candidates, schema.columns)
        elif schema.format in CRITEO or isinstance(candidates, str | bytes | Mapping):
            raise UsageError(
                "Candidates are a list of lines or dicts, each with some of a row's features. "
                "Criteo's lines are always whole: give predict a list of them."
            )
        else:
            both = self._read(row), lines_as_rows(schema, candidates)
        shared, own = map(self._engine.with_keys, both)
        intercept = float(self._engine.model.parameters.intercept["w"][0])
        base = float(self._engine.margins(shared)[0]) - intercept
        products = np.einsum("ij,j->i", self._factors(own), self._factors(shared).sum(axis=0))
        owners = np.repeat(np.arange(own.size), np.diff(own.starts))
        pairs = np.bincount(owners, products, minlength=own.size)
        return self._outputs(base + pairs + self._engine.margins(own))

    def predict_in_memory(self, rows: Sequence[Any]) -> Iterator[dict[str, Any]]:
        return ({"prediction": self.score_row(row)} for row in rows)

    def predict(self, data: Sequence[str]) -> Iterator[dict[str, Any]]:
        parts: Any = TrainedMachine(self._spec, self._engine, InputSettings()).predict(
            data, keep=[]
        )
        return ({"prediction": float(cell)} for (cells,) in parts for cell in cells)

    def _table_parts(self, row: Any, candidates: Any, columns: Columns) -> tuple[Rows, Rows]:
        from looseknit.fm.reading.frames import Frame

        frame = Frame(candidates)
        if not frame.size:
            return self._readers(frozenset(columns.features))[0](row), no_rows()
        if not (varying := frozenset(frame.columns).intersection(columns.features)):
            name = next(iter(frame.columns), "")
            raise UsageError(
                f"The model uses no column of the candidates, such as {quoted(name)}."
                + suggestion(name, columns.features)
            )
        read_row, read_frame = self._readers(varying)
        return read_row(row), read_frame(frame)

    def _new_readers(self, in_frame: frozenset[str]) -> tuple[TableRow, Callable[[Any], Rows]]:
        """For a row with the other features, and a frame with these."""
        from looseknit.fm.reading.frames import FrameReader

        columns = self._spec.input.columns
        assert columns
        others = set(columns.features) - in_frame
        return TableRow(columns, others), FrameReader(columns.only(set(in_frame)))

    def _factors(self, rows: Rows) -> Array:
        """Of each entry, times its value."""
        parameters = self._engine.model.parameters
        places = parameters.cells["row"][rows.keys]
        scales = (places > 0) * rows.all_values()
        return parameters.factors[np.maximum(places, 0), : self._spec.dim] * scales[:, None]

    def _outputs(self, margins: Array) -> Array:
        if (overflowed := np.flatnonzero(~np.isfinite(margins))).size:
            raise UsageError(f"Row {overflowed[0] + 1} has values too large to score.")
        margins = margins.astype(np.float64)
        return probabilities(margins) if self._spec.loss == "logistic" else margins
