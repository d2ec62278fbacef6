"""A run, opened to evaluate, to predict or to export."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from looseknit.cluster.fault_settings import FaultSettings
from looseknit.errors import UsageError
from looseknit.files.splits import files_to_score
from looseknit.files.tables import write_table
from looseknit.fm.command import Spec, read_run
from looseknit.fm.data.loading import report_bad_rows, usable
from looseknit.fm.engine import Engine
from looseknit.fm.index import UNKNOWN
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.gradients import Objective
from looseknit.fm.model_file import load_model
from looseknit.fm.reading.blocks import Block
from looseknit.fm.reading.reader import Reader
from looseknit.fm.rows import no_rows
from looseknit.fm.scores import Scores, probabilities
from looseknit.fm.settings import InputSettings
from looseknit.fm.start import load_last_checkpoint
from looseknit.fm.workers import working
from looseknit.runs.folder import RunFolder

_FEW_ROWS, _SAMPLED_IDS = 10, 256


def load_weights(folder: RunFolder, engine: Engine) -> None:
    """This worker's part of the model, or if the run has not finished, of its last checkpoint."""
    has_model = engine.team.gather(folder.model.is_file())[0]  # it may appear at any moment
    (load_model if has_model else load_last_checkpoint)(folder, engine)


@contextmanager
def opened(folder: RunFolder, settings: InputSettings, threads: int) -> Iterator["TrainedMachine"]:
    spec = read_run(folder)[1]
    with working(spec.dim, threads, FaultSettings(), advice="") as engine:
        load_weights(folder, engine)
        yield TrainedMachine(spec, engine, settings)


class TrainedMachine:
    def __init__(self, spec: Spec, engine: Engine, settings: InputSettings) -> None:
        self.is_leader = engine.team.rank == 0
        self._spec, self._engine, self._team, self._settings = spec, engine, engine.team, settings
        self._objective = Objective(spec.loss == "logistic")

    def evaluate(self, data: Sequence[str]) -> dict[str, float]:
        team, scores = self._team, Scores(self._objective)
        reader = Reader(
            self._spec.input,
            self._settings,
            self._engine.threads,
            rank=team.rank,
            workers=team.size,
        )
        for block, margins in self._scored(reader, files_to_score(data, labelled=True)):
            good = usable(block.rows)
            scores.add(block.rows.where(good), margins[good])
        if not (figures := scores.over(team))["examples"]:
            raise UsageError(f"There are no rows in {', '.join(data)}.")
        if not all(map(math.isfinite, figures.values())):
            raise UsageError(f"{', '.join(data)} has values too large to score.")
        return figures

    def write_predictions(self, data: Sequence[str], keep: Sequence[str], out: Path) -> int | None:
        """Returns how many, on the leader."""
        keep = [name for names in keep for name in names.split(",")]
        parts = self.predict(data, keep)
        if self.is_leader:
            names = (f"input_{name}" if name == "prediction" else name for name in keep)
            rows = (row for columns in parts for row in zip(*columns, strict=True))
            return write_table(out, [*names, "prediction"], rows)
        deque(parts, maxlen=0)
        return None

    def predict(self, data: Sequence[str], keep: Sequence[str]) -> Iterator[list[Sequence[object]]]:
        """The kept columns, then the predictions, in the input's order. A bad row has None.

        The leader reads, and the other workers, which must run through it too, lend their weights.
        """
        if keep and not self._spec.input.columns:
            raise UsageError("--keep is for tables. The predictions are in the input's order.")
        reader = Reader(self._spec.input, self._settings, self._engine.threads, False, keep)
        size = 0
        files = files_to_score(data, labelled=False) if self.is_leader else []
        for block, margins in self._scored(reader, files):
            outputs = margins.astype(np.float64)
            bad = np.isnan(block.rows.labels)
            if (overflowed := np.flatnonzero(~np.isfinite(outputs) & ~bad)).size:
                number = size + overflowed[0] + 1
                raise UsageError(
                    f"Row {number} of {', '.join(data)} has values too large to score."
                )
            outputs = probabilities(outputs) if self._objective.logistic else outputs
            cells: list[object] = list(outputs.astype(np.float32))
            for row in np.flatnonzero(bad):
                cells[row] = None
            size += len(cells)
            yield [*block.kept, cells]
        if self.is_leader and not size:
            raise UsageError(f"There are no rows in {', '.join(data)}.")

    def _scored(self, reader: Reader, files: list[Path]) -> Iterator[tuple[Block, Array]]:
        blocks = (block for _, block in reader.blocks(files))
        size, extremes, ids = 0, set[float](), list[int]()
        for block in self._team.in_step(blocks, Block(no_rows(), 0)):
            yield block, (margins := self._engine.margins(self._engine.with_keys(block.rows)))
            size += len(margins)
            if len(margins) and len(extremes) < 2:
                extremes |= {margins.min(), margins.max()}
                ids = ids or block.rows.keys[:_SAMPLED_IDS].tolist()
        bad, firsts = zip(*self._team.gather([reader.bad, reader.first_bad]), strict=True)
        report_bad_rows(sum(bad), next(filter(None, firsts), ""), self._settings.max_bad_rows)
        sizes, kinds, samples = zip(*self._team.gather([size, len(extremes), ids]), strict=True)
        if sum(sizes) > _FEW_ROWS and max(kinds) == 1:
            self._require_known(next(filter(None, samples), []))

    def _require_known(self, ids: list[int]) -> None:
        """Predictions that are all the same are right for equal rows, or from an empty model."""
        index = self._engine.model.index
        known = bool((index.find(np.array(ids, np.uint64)) != UNKNOWN).any())
        knows, learnt = zip(*self._team.gather([known, index.size > 1]), strict=True)
        if ids and any(learnt) and not any(knows):
            raise UsageError(
                "The model knows none of this data's features, so every prediction would be the "
                "same. Give the ids and the spelling that training had."
            )
