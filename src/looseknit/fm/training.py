"""One worker's part in `train fm`: from files to a finished run folder."""

import logging
import os
import time
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from looseknit.cluster.fault_settings import FaultSettings
from looseknit.errors import InputLostError, LooseknitError, UsageError
from looseknit.fm.checkpoints import Shelf, UnsavedError
from looseknit.fm.command import Command, Spec, read_run
from looseknit.fm.data.loading import Facts
from looseknit.fm.data.sources import Sources, cache_folder
from looseknit.fm.engine import Engine
from looseknit.fm.fit import Figures, Fit
from looseknit.fm.lineage import Lineage, pose
from looseknit.fm.model_file import model_bytes
from looseknit.fm.recipe import Recipe, choose_recipe, dim_of
from looseknit.fm.saving import Saver
from looseknit.fm.scores import in_words
from looseknit.fm.settings import ResourceSettings
from looseknit.fm.solvers.base import Problem
from looseknit.fm.start import Start, continue_from, require_same_input, resume_from
from looseknit.fm.workers import working
from looseknit.progress import showing_progress
from looseknit.runs.folder import RunFolder
from looseknit.runs.lock import occupying

log = logging.getLogger(__name__)

_CHECKPOINTS_KEPT = 2


@dataclass
class Training:
    folder: RunFolder
    command: Command
    resources: ResourceSettings
    faults: FaultSettings
    directory: Path = Path()
    """Where the command's paths were given from."""
    overwrite: bool = False

    def run(self) -> bool:
        """Returns whether this worker is the leader."""
        self._began = time.monotonic()
        dim, threads = dim_of(self.command.learning), self.resources.thread_count()
        with ExitStack() as stack:
            engine = stack.enter_context(
                working(dim, threads, self.faults, self.folder.advice, self.resources.max_delay)
            )
            self._require_agreement(engine)
            token = engine.team.gather(uuid.uuid4().hex)[0]
            stack.enter_context(occupying(self.folder.path, token, engine.team.rank))
            start, spec = self._find_start(engine)
            sources = Sources.find(self.command, self.directory, spec, engine)
            cache = stack.enter_context(cache_folder(self.resources.cache, self.folder, sources))
            data, facts = stack.enter_context(sources.loaded(cache, self.resources.budget()))
            recipe = self._recipe(start, facts, sources, engine)
            self._begin(Spec(loss=recipe.loss, dim=dim, input=sources.schema), start, engine)
            problem, lineage = pose(engine, data, facts, recipe, start.lineage)
            self._train(problem, lineage, facts, start)
        return engine.team.rank == 0

    def _require_agreement(self, engine: Engine) -> None:
        own = [self.command.as_json(), self.resources.max_delay]
        if any(other != own for other in engine.team.gather(own)):
            raise UsageError("The workers were given different options. Give all the same command.")

    def _find_start(self, engine: Engine) -> tuple[Start, Spec | None]:
        unfinished = not self.overwrite and self.folder.can_continue(self.command.as_json())
        if engine.team.gather(unfinished)[0] and (start := resume_from(self.folder, engine)):
            return start, read_run(self.folder)[1]
        if self.command.init_from:
            earlier = RunFolder.at(self.command.init_from, self.directory)
            return continue_from(earlier, engine), read_run(earlier)[1]
        return Start(), None

    def _recipe(self, start: Start, facts: Facts, sources: Sources, engine: Engine) -> Recipe:
        if start.resumed and start.lineage:
            require_same_input(start, facts, sources.files, self.folder.path)
            log.info("Resuming in epoch %d.", start.history.epoch + 1)
            return start.lineage.recipe
        learning, fine = self.command.learning, self.command.difacto or {}
        recipe = choose_recipe(learning, facts.train, engine.team.size, **fine)
        _check_labels(recipe, facts, first_training=start.lineage is None)
        before = start.facts
        same_rows = before and before.digest == facts.digest and before.held == facts.held
        if not same_rows or not start.lineage or start.lineage.recipe.solver != recipe.solver:
            start.history.best = start.solver = None
        elif _penalties(start.lineage.recipe) != _penalties(recipe):
            start.solver = None
        if learning.early_stopping and not facts.held.rows:
            log.warning("--early-stopping has no effect, with no rows to validate on.")
        return recipe

    def _begin(self, spec: Spec, start: Start, engine: Engine) -> None:
        team, folder = engine.team, self.folder
        if team.rank == 0 and not start.resumed:
            machine = self.resources.model_dump(exclude_unset=True)
            machine |= self.faults.model_dump(exclude_unset=True)
            machine["workers"] = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            machine["directory"] = str(self.directory.absolute())
            folder.begin(self.command.as_json(), spec.model_dump(mode="json"), machine)
        elif team.rank == 0:
            folder.rewind(start.history.epoch)
        team.gather(None)
        if not all(team.gather(folder.can_continue(self.command.as_json()))):
            raise UsageError(
                f"Not every worker sees {folder.path}. Name a folder that all share, or a URL."
            )

    def _train(self, problem: Problem, lineage: Lineage, facts: Facts, start: Start) -> None:
        engine, recipe = problem.engine, problem.recipe
        fit = Fit(problem, facts.held.rows > 0, start.history, start.best)
        if start.solver is not None:
            fit.solver.restore(start.solver)
        shelf = Shelf(self.folder.checkpoints, engine)

        def save() -> None:
            try:
                shelf.save(fit, lineage, facts)
            except UnsavedError as error:  # a full disk may have room again by the end
                log.warning("%s", error)
            shelf.prune(_CHECKPOINTS_KEPT)

        saver = Saver(save, engine, self.faults, self.folder.advice)
        _announce(problem, facts)
        with saver.signals.caught(), showing_progress(lambda: engine.team.rank == 0) as show:

            def pause(share: float) -> None:
                show((fit.history.epoch + share) / recipe.epochs, f"epoch {fit.history.epoch + 1}")
                saver.pause()

            try:
                for figures in fit.epochs(pause):
                    self._record(figures, engine)
                    if not fit.history.over:
                        saver.pause(fit.history.epoch)
                scores = fit.final_scores()
            except InputLostError as error:
                save()
                raise LooseknitError(f"{error} {self.folder.advice}") from None
            save()
            self._finish(problem, fit, scores, facts)
            shelf.prune(1)

    def _record(self, figures: Figures, engine: Engine) -> None:
        if engine.team.rank == 0:
            self.folder.record(figures | {"seconds": round(time.monotonic() - self._began, 3)})
            line = f"Epoch {figures['epoch']}: objective {figures['objective']:.6f}"
            line += f", training loss {figures['train_loss']:.4f}"
            log.info("%s%s.", line, f"; {in_words(figures)}" if "examples" in figures else "")

    def _finish(self, problem: Problem, fit: Fit, scores: Figures, facts: Facts) -> None:
        engine, history = problem.engine, fit.history
        cells = engine.model.parameters.cells
        own = [len(cells) - 1, (cells["w"] != 0).sum(), (cells["row"] > 0).sum()]
        features, weights, factors = map(int, engine.team.total(own))
        assert history.best
        summary: dict[str, Any] = history.best | scores
        summary |= {"epoch": int(history.best["epoch"]), "examples": int(scores["examples"])}
        summary |= {"epochs": history.epoch, "held_out": facts.held.rows > 0}
        summary |= {"train_examples": facts.train.rows, "bad_rows": facts.bad}
        summary |= {"features": features, "weights": weights, "factors": factors}
        summary |= {
            "workers": engine.team.size,
            "seconds": round(time.monotonic() - self._began, 3),
        }
        pieces = model_bytes(engine.model, problem.objective, engine.team)
        if engine.team.rank > 0:
            list(pieces)
        else:
            try:
                self.folder.finish(pieces, summary)
            except UsageError as error:
                raise LooseknitError(f"{error} {self.folder.advice}") from None
        engine.team.gather(None)
        log.info(
            "Kept epoch %d, with %s weights, and factors for %s features: %s%s.",
            *(summary["epoch"], f"{weights:,}", f"{factors:,}", in_words(summary)),
            "" if facts.held.rows else " of the training data",
        )
        if not summary["epoch"]:
            log.warning("No epoch improved on the model of --init-from, so it is unchanged.")
        if not weights:
            log.warning("Every weight is zero. Lower --l1, or train for longer.")


def _penalties(recipe: Recipe) -> tuple[float, ...]:
    return recipe.l1, recipe.l2, recipe.v_l2, recipe.min_count, recipe.v_threshold


def _check_labels(recipe: Recipe, facts: Facts, first_training: bool) -> None:
    rows = facts.train
    if recipe.loss != "logistic":
        return
    if (first_training or rows.other_labels) and rows.positive_rows in (0, rows.rows):
        kind = "positive, over 0" if rows.positive_rows else "negative, 0 or less"
        raise UsageError(
            f"Every label is {kind}. Logistic loss needs both classes, as 1 and 0. "
            "For ratings or amounts, give --loss squared."
        )
    if rows.other_labels:
        log.warning("Some labels are not 0, 1 or -1. Those over 0 count as positive.")


def _announce(problem: Problem, facts: Facts) -> None:
    recipe, engine = problem.recipe, problem.engine
    how = f"{recipe.loss} loss, {recipe.dim} factors, by {recipe.solver}"
    if engine.team.size > 1:
        how += f" on {engine.team.size} workers"
    log.info("Training on %s rows: %s.", f"{facts.train.rows:,}", how)
    if facts.held.rows:
        log.info("Validating on %s others.", f"{facts.held.rows:,}")
