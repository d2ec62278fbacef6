"""Where a run starts: from nothing, from its own last checkpoint, or from another run's end."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from looseknit.errors import LooseknitError, UsageError
from looseknit.files.paths import AccessError
from looseknit.fm.centres import Centres
from looseknit.fm.checkpoints import Saved, Shelf
from looseknit.fm.command import read_run
from looseknit.fm.data.loading import Facts
from looseknit.fm.engine import Engine
from looseknit.fm.fit import FitHistory
from looseknit.fm.kernels.updates import Parameters
from looseknit.fm.lineage import Lineage
from looseknit.fm.model import Piece
from looseknit.fm.model_file import Folded
from looseknit.runs.checkpoints import DamagedError, require_own
from looseknit.runs.folder import RunFolder

log = logging.getLogger(__name__)


@dataclass
class Start:
    history: FitHistory = field(default_factory=FitHistory)
    lineage: Lineage | None = None
    facts: Facts | None = None
    """Of the data that was trained on last."""
    best: Parameters | None = None
    solver: Piece | None = None
    resumed: bool = False
    run: str = ""
    """The id in the checkpoint that it resumes from."""
    anchor: Parameters | None = None


def resume_from(folder: RunFolder, engine: Engine, run: str) -> Start | None:
    """Puts the checkpoint's weights in the engine's model. None if there is no checkpoint."""

    def read(saved: Saved) -> Start:
        require_own(folder.checkpoints, saved.manifest.run, run)
        engine.model.parameters, manifest = saved.parameters("model"), saved.manifest
        best, anchor = saved.parameters_if_any("best"), saved.parameters_if_any("anchor")
        known = manifest.history, manifest.lineage, manifest.facts
        return Start(*known, best, saved.solver_state(), True, manifest.run, anchor)

    return _newest_sound(folder, engine, read)


def continue_from(folder: RunFolder, engine: Engine) -> Start:
    """From the model that the run kept, or would have kept."""

    def read(saved: Saved) -> Start:
        before, is_last = saved.manifest.history, not saved.has("best")
        engine.model.parameters = saved.parameters("model" if is_last else "best")
        if not before.over and folder.is_finished():
            raise UsageError(
                f"{folder.path} has lost the checkpoint of its end, which --init-from needs."
            )
        if not before.over:
            log.warning("%s has not finished. Taking its last checkpoint.", folder.path)
        history = FitHistory(before.earlier + int(before.best["epoch"] if before.best else 0))
        history.best = before.best and before.best | {"epoch": 0}
        state = saved.solver_state() if is_last and before.over else None
        lineage, facts = saved.manifest.lineage, saved.manifest.facts
        if (given := read_run(folder)[0].learning.val_share) is not None:
            lineage = replace(lineage, val_share=given)
        return Start(
            history, lineage, facts, solver=state, anchor=saved.parameters_if_any("anchor")
        )

    if start := _newest_sound(folder, engine, read):
        return start
    raise UsageError(f"{folder.path} has no checkpoint, which --init-from needs for its state.")


def load_last_checkpoint(folder: RunFolder, engine: Engine) -> None:
    """The model that an unfinished run would keep if it ended there."""
    tried: list[Saved] = []

    def read(saved: Saved) -> Start:
        require_own(folder.checkpoints, saved.manifest.run, folder.identity().id)
        engine.model.parameters = saved.parameters("best" if saved.has("best") else "model")
        tried.append(saved)
        return Start()

    if not _newest_sound(folder, engine, read):
        raise folder.nothing_saved()
    saved, model = tried[-1], engine.model
    lineage, epoch = saved.manifest.lineage, saved.manifest.history.epoch
    model.parameters = model.restored(Folded(model, lineage.objective, engine.team).pieces())
    model.centres = Centres({})
    if engine.team.rank == 0:
        log.warning(
            "%s has no finished model. This is its checkpoint %s, %s%s.",
            *(folder.path, saved.name, f"after epoch {epoch}" if epoch else "in its first epoch"),
            ", with the weights of its best epoch so far" * saved.has("best"),
        )


def require_same_input(start: Start, facts: Facts, files: list[Path], run: Path) -> None:
    assert start.facts
    then, now = start.facts.digests, facts.digests
    for number in sorted(then.keys() | now.keys()):
        if then.get(number, 0) != now.get(number, 0):
            changed = files[number] if number < len(files) else "The list of input files"
            raise UsageError(
                f"{changed} has changed since {run} began. Restore it, or go on with the new data "
                f"in another run, with --init-from {run}."
            )


def _newest_sound(
    folder: RunFolder, engine: Engine, read: Callable[[Saved], Start]
) -> Start | None:
    faults: list[str] = []
    for path in Shelf(folder.checkpoints, engine).newest_first():
        start, fault, outage = None, "", ""
        try:
            start = read(Saved(path, engine))
        except DamagedError as error:
            fault = str(error)
        except AccessError as error:
            outage = str(error)
        damages, outages = zip(*engine.team.gather([fault, outage]), strict=True)
        if outage := next(filter(None, outages), ""):
            raise AccessError(outage)
        if not (fault := next(filter(None, damages), "")):
            for fault in faults:
                log.warning("%s Going on from an earlier checkpoint.", fault)
            return start
        faults.append(fault)
    if faults:
        raise LooseknitError(
            f"{faults[0]} No other checkpoint is whole. Restore it, or train anew."
        )
    return None
