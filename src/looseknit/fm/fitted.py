"""A model that is trained on rows in memory, and its way into a run folder."""

import math
import time
from dataclasses import dataclass, replace

import numpy as np

from looseknit.fm.checkpoints import Shelf
from looseknit.fm.command import Command, Spec
from looseknit.fm.data.dataset import Dataset
from looseknit.fm.data.loading import Facts, Split, fill
from looseknit.fm.engine import Engine
from looseknit.fm.fit import Figures, Fit, FitDivergedError, FitHistory
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.lineage import Lineage, set_up, tally_with
from looseknit.fm.model import Model
from looseknit.fm.model_file import model_bytes
from looseknit.fm.reading.blocks import Block
from looseknit.fm.reading.schema import Schema
from looseknit.fm.recipe import DEFAULT_VAL_SHARE, choose_recipe, dim_of
from looseknit.fm.row_weights import WeightScale
from looseknit.fm.rows import Rows, unless_ones
from looseknit.fm.scores import outputs_of
from looseknit.fm.settings import ColumnSettings, LearningSettings
from looseknit.fm.summary import summarise
from looseknit.runs.folder import RunFolder
from looseknit.runs.session import Session

_BLOCK_ROWS = 1 << 16
_FOLDS, _ENOUGH_SCORED_ROWS = 5, 1000


@dataclass(frozen=True)
class Fitted:
    model: Model
    settings: LearningSettings
    lineage: Lineage
    weights: WeightScale
    facts: Facts
    """This and the rest are of the last training."""
    history: FitHistory
    epochs: list[Figures]
    scores: Figures
    seconds: float

    @staticmethod
    def train(
        rows: Rows,
        weights: Array,
        settings: LearningSettings,
        threads: int,
        one_pass: bool,
        before: "Fitted | None" = None,
    ) -> "Fitted":
        """The model of `before` is trained in place."""
        began, earlier = time.monotonic(), before.lineage if before else None
        engine = Engine(before.model if before else Model(dim_of(settings)), threads)
        scale = (before.weights if before else WeightScale()).after(weights[weights > 0])
        # Before they are narrowed, since float32 may not hold them.
        rows = rows._replace(weights=unless_ones((weights / scale.unit).astype(np.float32)))
        share = DEFAULT_VAL_SHARE if settings.val_share is None else settings.val_share
        data = Dataset(engine, chooses_centres=not before and settings.allows_centring)
        split = Split(0 if one_pass else share, settings.seed, 1)
        blocks = (
            (0, Block(rows.take(np.arange(n, min(n + _BLOCK_ROWS, rows.size))), n))
            for n in range(0, rows.size, _BLOCK_ROWS)
        )
        facts = fill(data, blocks, split, engine.team)
        unit = earlier.recipe.penalty_unit if earlier else scale.unit
        recipe = choose_recipe(settings, tally_with(facts, earlier), 1, unit, weight_unit=1.0)
        recipe = replace(recipe, epochs=1) if one_pass else recipe
        problem, lineage = set_up(engine, data, facts, recipe, earlier)
        history = FitHistory(before.history.earlier + before.history.epoch if before else 0)
        fit = Fit(problem, facts.held.rows > 0, history)
        epochs = list(fit.epochs())
        scores = {"examples": 0.0} if one_pass else fit.final_scores()
        lineage = replace(lineage, is_update=len(lineage.counted) > 1, sets_aside=not one_pass)
        seconds = time.monotonic() - began
        return Fitted(
            engine.model, settings, lineage, scale, facts, history, epochs, scores, seconds
        )

    def outputs(self, rows: Rows, threads: int) -> Array:
        """Log odds, or amounts."""
        engine = Engine(self.model, threads)
        margins = engine.margins(engine.with_keys(self.model.centres.applied(rows)))
        return outputs_of(margins, self.lineage.objective)

    def save(self, folder: RunFolder, schema: Schema, overwrite: bool) -> None:
        engine, recipe = Engine(self.model, threads=1), self.lineage.recipe
        columns = ColumnSettings(label=schema.columns and schema.columns.label)
        command = Command(data=[], columns=columns, learning=self.settings)
        session = Session(folder, command.as_json(), overwrite)
        with session.locked():
            session.find_run()
            spec = Spec(loss=recipe.loss, dim=recipe.dim, input=schema)
            session.resumes = False  # what a save that was cut short left is another model's
            session.begin(spec.model_dump(mode="json"), machine={})
            for figures in self.epochs:
                session.folder.record(figures)
            shelf = Shelf(session.folder.checkpoints, engine, session.id)
            shelf.save(self.history, self.lineage, self.facts, {}, best=self.model.parameters)
            summary = summarise(engine, self.history, self.scores, self.facts, self.seconds)
            session.finish(model_bytes(self.model, self.lineage.objective, engine.team), summary)


def cross_validated_loss(rows: Rows, weights: Array, settings: LearningSettings) -> float:
    """To compare with that of other features for the same labels, weights and settings."""
    order = np.random.default_rng(settings.seed).permutation(np.flatnonzero(weights))
    if len(order) < _FOLDS:
        return math.inf
    folds, loss = np.array_split(order, _FOLDS), 0.0
    for held in folds[: math.ceil(_ENOUGH_SCORED_ROWS / len(folds[0]))]:
        kept = np.setdiff1d(order, held)
        try:
            fitted = Fitted.train(rows.take(kept), weights[kept], settings, 1, one_pass=False)
        except FitDivergedError:
            return math.inf
        y, outputs = rows.labels[held], fitted.outputs(rows.take(held), threads=1)
        is_logistic = fitted.lineage.objective.logistic
        losses = np.logaddexp(0, outputs) - y * outputs if is_logistic else (outputs - y) ** 2
        loss += float(weights[held] @ losses)
    return loss if math.isfinite(loss) else math.inf
