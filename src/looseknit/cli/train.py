"""`looseknit train`."""

import json as json_module
import logging
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import CycloptsError, Group, Parameter
from pydantic import ValidationError

from looseknit.cli.logs import leave_data_warnings_to_first_worker
from looseknit.cluster.launcher import launch
from looseknit.cluster.placement import find_placement
from looseknit.errors import UsageError
from looseknit.runs.folder import RunFolder
from looseknit.tasks.image.settings import ImageSettings
from looseknit.training.config_file import ConfigFile
from looseknit.training.settings import LoopSettings, MachineSettings, StrategySettings

log = logging.getLogger(__name__)


def _options(title: str) -> Parameter:
    return Parameter(name="*", group=Group.create_ordered(title), consume_multiple=True)


ImageOptions = Annotated[ImageSettings, _options("Images")]
LoopOptions = Annotated[LoopSettings, _options("Training")]
StrategyOptions = Annotated[StrategySettings, _options("Strategy")]
MachineOptions = Annotated[MachineSettings, _options("This machine")]


def image(
    *data: str,
    out: Path,
    val: list[str] | None = None,
    config: str | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    json: bool = False,
    images: ImageOptions = ImageSettings(),
    loop: LoopOptions = LoopSettings(),
    mixing: StrategyOptions = StrategySettings(),
    machine: MachineOptions = MachineSettings(),
    arguments: Annotated[list[str], Parameter(parse=False)],
) -> None:
    """Train an image classifier.

    Args:
        data: Folders of class folders, IDX files or their folder, or `digits`.
        out: The run folder to write.
        val: Data to score after each epoch. Default: the val/ or test/ beside DATA's train/.
        config: A TOML file of the options below, or the recipe `imagenet`. Options given here win.
        workers: How many to start on this machine. Default: 1.
        overwrite: Replace the run that is in --out.
        json: Print the summary as one JSON object.
    """
    if not data:
        raise UsageError('Name the data to train on: a folder, an IDX file, or "digits".')
    file = ConfigFile(config, [type(given) for given in (images, loop, mixing, machine)])
    images, loop, mixing = file.under(images), file.under(loop), file.under(mixing)
    machine = file.under(machine)
    loop.check()
    command = {"data": list(data), "val": val or []}
    for settings in (images, loop, mixing):
        command |= settings.model_dump(exclude_none=True)
    folder = RunFolder(out)
    if not overwrite:
        folder.require_free(command)
    if _started_workers(workers, arguments):
        return

    from looseknit.tasks.image.task import prepare
    from looseknit.training.train import train

    leave_data_warnings_to_first_worker()
    summary = train(prepare(data, val or [], images), loop, mixing, machine, folder, command)
    if summary is not None:
        if json:
            print(json_module.dumps(summary), flush=True)
        log.info("The model is in %s", folder.model)


def _started_workers(workers: int | None, arguments: list[str]) -> bool:
    """Run this same command in each worker, unless this process is one already."""
    placement = find_placement()
    if placement is None and workers not in (None, 1):
        launch([sys.executable, "-m", "looseknit", *arguments], workers or 0)
        return True
    if placement is not None and workers not in (None, placement.size):
        raise UsageError(
            f"--workers is {workers}, but this process was started as one of {placement.size}, "
            "by torchrun, SLURM or RANK. Leave --workers out."
        )
    return False


def explain(error: CycloptsError) -> str:
    cause = error.__cause__
    if isinstance(cause, ValidationError):
        first = cause.errors()[0]
        return f"--{str(first['loc'][0]).replace('_', '-')} is {first['input']}. {first['msg']}."
    return str(error)
