"""One worker's part in `train fm`: from files to a finished run folder."""

import logging
import os
import time
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from looseknit.cluster.fault_settings import FaultSettings
from looseknit.errors import InputLostError, LooseknitError, UsageError
from looseknit.fm.checkpoints import Shelf, UnsavedError
from looseknit.fm.command import Command, Spec, read_run
from looseknit.fm.data.dataset import Dataset
from looseknit.fm.data.loading import Facts
from looseknit.fm.data.sources import Sources, cache_folder
from looseknit.fm.engine import Engine
from looseknit.fm.fit import Figures, Fit
from looseknit.fm.lineage import Lineage
from looseknit.fm.model_file import model_bytes
from looseknit.fm.recipe import dim_of
from looseknit.fm.saving import Saver
from looseknit.fm.scores import in_words
from looseknit.fm.settings import ResourceSettings
from looseknit.fm.solvers.base import Problem
from looseknit.fm.start import Start, continue_from, require_same_input, resume_from
from looseknit.fm.summary import summarise
from looseknit.fm.training_plan import TrainingPlan
from looseknit.fm.workers import working
from looseknit.progress import showing_progress
from looseknit.runs.folder import RunFolder
from looseknit.runs.session import Session

log = logging.getLogger(__name__)

_CHECKPOINTS_KEPT = 2


@dataclass
class Training:
    session: Session
    command: Command
    resources: ResourceSettings
    faults: FaultSettings
    directory: Path = Path()
    """Where the command's paths were given from."""

    def run(self) -> bool:
        """Returns whether this worker is the leader."""
        self._began = time.monotonic()
        dim, threads = dim_of(self.command.learning), self.resources.thread_count()
        with ExitStack() as stack:
            delay = self.resources.max_delay if self.command.learning.solver == "sgd" else 0
            engine = stack.enter_context(
                working(dim, threads, self.faults, self.session.advice, delay)
            )
            self._require_agreement(engine)
            token = engine.team.gather(uuid.uuid4().hex)[0]
            stack.enter_context(self.session.locked(token, engine.team.rank))
            self.session.find_run()
            start, spec = self._find_start(engine)
            plan = TrainingPlan(self.command, start, engine)
            data, facts, sources = stack.enter_context(
                self._loaded(plan, spec, engine, start.resumed)
            )
            if start.resumed:
                require_same_input(start, facts, sources.files, self.session.out.path)
                log.info("Resuming in epoch %d.", start.history.epoch + 1)
            problem, lineage = plan.set_up(data, facts)
            self._begin(
                Spec(loss=problem.recipe.loss, dim=dim, input=sources.schema), start, engine
            )
            self._train(problem, lineage, facts, start)
        return engine.team.rank == 0

    def _require_agreement(self, engine: Engine) -> None:
        own = [self.command.as_json(), self.resources.max_delay]
        if any(other != own for other in engine.team.gather(own)):
            raise UsageError("The workers were given different options. Give all the same command.")

    def _find_start(self, engine: Engine) -> tuple[Start, Spec | None]:
        session = self.session
        resumes, session.id = engine.team.gather([session.resumes, session.id])[0]
        if resumes and (start := resume_from(session.folder, engine, session.id)):
            session.id = session.id or start.run
            return start, read_run(session.folder)[1]
        session.resumes = False
        if self.command.init_from:
            earlier = RunFolder.at(self.command.init_from, self.directory)
            return continue_from(earlier, engine), read_run(earlier)[1]
        return Start(), None

    @contextmanager
    def _loaded(
        self, plan: TrainingPlan, spec: Spec | None, engine: Engine, resumed: bool
    ) -> Iterator[tuple[Dataset, Facts, Sources]]:
        """The rows are split as they were last time, and read again if they need another split."""
        found = Sources.find(plan.command, self.directory, spec, engine, resumed)
        while True:
            share = found.split.share * plan.sets_aside
            sources = replace(found, split=found.split._replace(share=share))
            with (
                cache_folder(self.resources.cache, self.session.out, sources) as cache,
                sources.loaded(cache, self.resources.budget()) as (data, facts, schema),
            ):
                plan.choose_split(facts)
                if share == found.split.share * plan.sets_aside:
                    yield data, facts, replace(sources, schema=schema)
                    return
            del data
            engine.model.forget_sightings()

    def _begin(self, spec: Spec, start: Start, engine: Engine) -> None:
        team, session = engine.team, self.session
        if team.rank == 0:
            machine = self.resources.model_dump(exclude_unset=True)
            machine |= self.faults.model_dump(exclude_unset=True)
            machine["workers"] = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            machine["directory"] = str(self.directory.absolute())
            session.begin(spec.model_dump(mode="json"), machine)
            session.folder.rewind(start.history.epoch)
        session.id = team.gather(session.id)[0]
        if not all(team.gather(session.folder.identity().id == session.id)):
            raise UsageError(
                f"Not every worker sees {session.out.path}. Name a folder that all share, or a URL."
            )

    def _train(self, problem: Problem, lineage: Lineage, facts: Facts, start: Start) -> None:
        engine, recipe = problem.engine, problem.recipe
        fit = Fit(problem, facts.held.rows > 0, start.history, start.best)
        if start.solver is not None:
            fit.solver.restore(start.solver)
        shelf = Shelf(self.session.folder.checkpoints, engine, self.session.id)

        def save() -> None:
            try:
                state = fit.solver.state()
                shelf.save(fit.history, lineage, facts, state, fit.best, problem.anchor)
            except UnsavedError as error:  # a full disk may have room again by the end
                log.warning("%s", error)
            shelf.prune(_CHECKPOINTS_KEPT)

        saver = Saver(save, engine, self.faults, self.session.advice)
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
                raise LooseknitError(f"{error} {self.session.advice}") from None
            save()
            shelf.prune(1)
            self._finish(problem, fit, scores, facts)

    def _record(self, figures: Figures, engine: Engine) -> None:
        if engine.team.rank == 0:
            self.session.folder.record(
                figures | {"seconds": round(time.monotonic() - self._began, 3)}
            )
            line = f"Epoch {figures['epoch']}: objective {figures['objective']:.6f}"
            line += f", training loss {figures['train_loss']:.4f}"
            log.info("%s%s.", line, f"; {in_words(figures)}" if "examples" in figures else "")

    def _finish(self, problem: Problem, fit: Fit, scores: Figures, facts: Facts) -> None:
        seconds = time.monotonic() - self._began
        summary = summarise(problem.engine, fit.history, scores, facts, seconds)
        weights, factors = summary["weights"], summary["factors"]
        self.session.persistently(lambda: self._write_model(problem, summary))
        log.info(
            "Kept epoch %d, with %s weights, and factors for %s features: %s%s.",
            *(summary["epoch"], f"{weights:,}", f"{factors:,}", in_words(summary)),
            "" if facts.held.rows else " of the training data",
        )
        if not summary["epoch"]:
            log.warning("No epoch improved on the model of --init-from, so it is unchanged.")
        if not weights:
            log.warning("Every weight is zero. Lower --l1, or train for longer.")

    def _write_model(self, problem: Problem, summary: dict[str, Any]) -> None:
        """Every worker calls it at once, and all raise if the leader cannot write."""
        team, fault = problem.engine.team, ""
        pieces = model_bytes(problem.engine.model, problem.objective, team)
        try:
            if team.rank == 0:
                self.session.finish(pieces, summary)
        except UsageError as error:
            fault = str(error)
        deque(pieces, maxlen=0)
        if fault := team.gather(fault)[0]:
            raise UsageError(fault)


def _announce(problem: Problem, facts: Facts) -> None:
    recipe, engine = problem.recipe, problem.engine
    how = f"{recipe.loss} loss, {recipe.dim} factors, by {recipe.solver}"
    if engine.team.size > 1:
        how += f" on {engine.team.size} workers"
    log.info("Training on %s rows: %s.", f"{facts.train.rows:,}", how)
    if facts.held.rows:
        log.info("Validating on %s others.", f"{facts.held.rows:,}")
