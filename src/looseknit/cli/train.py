"""`looseknit train` and `looseknit resume`."""

import json as json_module
import logging
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from pydantic import ValidationError

from looseknit.cli.logs import leave_data_warnings_to_first_worker
from looseknit.cli.options import (
    FaultOptions,
    ImageOptions,
    LaunchOptions,
    LoopOptions,
    MachineOptions,
    StrategyOptions,
)
from looseknit.cluster.placement import find_placement, was_restarted
from looseknit.cluster.reports import briefing
from looseknit.errors import UsageError
from looseknit.launching.launcher import launch
from looseknit.launching.settings import LaunchSettings
from looseknit.runs.folder import RunFolder
from looseknit.runs.lock import require_idle
from looseknit.tasks.image.settings import ImageSettings
from looseknit.training.config_file import ConfigFile, over
from looseknit.training.settings import (
    FaultSettings,
    LoopSettings,
    MachineSettings,
    StrategySettings,
)

log = logging.getLogger(__name__)


def image(
    *data: str,
    out: Path,
    val: list[str] | None = None,
    config: str | None = None,
    overwrite: bool = False,
    json: bool = False,
    launching: LaunchOptions = LaunchSettings(),
    images: ImageOptions = ImageSettings(),
    loop: LoopOptions = LoopSettings(),
    mixing: StrategyOptions = StrategySettings(),
    faults: FaultOptions = FaultSettings(),
    machine: MachineOptions = MachineSettings(),
    arguments: Annotated[list[str], Parameter(parse=False)],
) -> None:
    """Train an image classifier. The same command on an unfinished run resumes it.

    Args:
        data: Folders of class folders, IDX files or their folder, or `digits`.
        out: The run folder to write.
        val: Data to score after each epoch. Default: the val/ or test/ beside DATA's train/.
        config: A TOML file of the options below, or the recipe `imagenet`. Options given here win.
        overwrite: Replace the run that is in --out.
        json: Print the summary as one JSON object.
    """
    if not data:
        raise UsageError('Name the data to train on: a folder, an IDX file, or "digits".')
    file = ConfigFile(config, [type(given) for given in (images, loop, mixing, faults, machine)])
    images, loop, mixing = file.under(images), file.under(loop), file.under(mixing)
    loop.check()
    command = {"data": list(data), "val": val or []}
    for settings in (images, loop, mixing):
        command |= settings.model_dump(exclude_none=True)
    folder = RunFolder(out)
    overwrite &= not (was_restarted() and folder.can_continue(command))
    training = _Training(folder, command, launching, file.under(faults), file.under(machine))
    training.run(arguments, json, overwrite)


def resume(
    run: Path,
    /,
    *,
    json: bool = False,
    launching: LaunchOptions = LaunchSettings(),
    faults: FaultOptions = FaultSettings(),
    machine: MachineOptions = MachineSettings(),
    arguments: Annotated[list[str], Parameter(parse=False)],
) -> None:
    """Go on with an unfinished run from its last checkpoint, with any number of workers.

    Args:
        run: The folder that training wrote. Options that are left out are as they were then.
        json: Print the summary as one JSON object.
    """
    folder = RunFolder(run)
    config = folder.read_config()
    if not config["command"]:
        raise UsageError(f"{run} is from your own loop. To resume it, run that script again.")
    if folder.model.exists() and not briefing():
        log.info("This run has finished.")
        _show_result(folder, json)
        return
    before = config.get("machine", {})
    try:
        faults, machine = over(before, faults), over(before, machine)
        if launching.workers is None and (launching.coordinator or not find_placement()):
            launching = over({"workers": before.get("workers")}, launching)
        for kind in (ImageSettings(), LoopSettings(), StrategySettings()):
            over(config["command"], kind)
    except ValidationError as error:
        raise UsageError(f"{folder.config} is damaged at {error.errors()[0]['loc']}.") from None
    directory = Path(before.get("directory", ""))
    _Training(folder, config["command"], launching, faults, machine, directory).run(arguments, json)


@dataclass
class _Training:
    folder: RunFolder
    command: dict[str, Any]
    """All that makes it this run and no other."""
    launching: LaunchSettings
    faults: FaultSettings
    machine: MachineSettings
    directory: Path = Path()
    """Where the data's paths were given from."""

    def run(self, arguments: list[str], json: bool, overwrite: bool = False) -> None:
        """Be a worker, or run this same command in several."""
        if briefing():
            self._work(overwrite)
            return
        self.launching.check()
        launches = self._needs_launcher()
        if not self.launching.join and (launches or not find_placement()):
            require_idle(self.folder.path)
        if not overwrite:
            self.folder.require_free(self.command)
        if launches:
            # On a terminal the leader draws a bar, for which it needs the terminal itself.
            command = [sys.executable, "-m", "looseknit", *arguments]
            launch(command, self.launching, prefix_logs=not sys.stderr.isatty())
        if launches or self._work(overwrite):
            _show_result(self.folder, json)

    def _needs_launcher(self) -> bool:
        launching, placement = self.launching, find_placement()
        if launching.coordinator or placement is None:
            return bool(
                launching.coordinator or launching.max_restarts or (launching.workers or 1) > 1
            )
        if launching.max_restarts or launching.workers not in (None, placement.size):
            option = "--max-restarts" if launching.max_restarts else "--workers"
            raise UsageError(
                f"This process was started as one of {placement.size}, by torchrun, SLURM or RANK. "
                f"Leave {option} out, or start one process a machine and give --coordinator."
            )
        return False

    def _work(self, overwrite: bool) -> bool:
        from looseknit.job.run import Run
        from looseknit.tasks.image.task import prepare
        from looseknit.training.train import train

        leave_data_warnings_to_first_worker()
        command, faults, machine = self.command, self.faults, self.machine
        data, val = ([self._locate(name) for name in command[key]] for key in ("data", "val"))
        remembered = faults.model_dump(exclude_unset=True) | machine.model_dump(exclude_unset=True)
        remembered["workers"] = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        remembered["directory"] = str(self.directory.absolute())
        return train(
            prepare(data, val, over(command, ImageSettings())),
            over(command, LoopSettings()),
            over(command, StrategySettings()),
            faults,
            machine,
            Run(self.folder, command, machine=remembered, overwrite=overwrite),
            self.launching.min_workers,
        )

    def _locate(self, data: str) -> str:
        elsewhere = self.directory.absolute() != Path.cwd() and (self.directory / data).exists()
        return str(self.directory / data) if elsewhere else data


def _show_result(folder: RunFolder, json: bool) -> None:
    if not folder.model.exists():
        log.info("The job has finished. The model is on the hosts whose workers saw it through.")
        return
    if json:
        print(json_module.dumps(folder.read_summary()), flush=True)
    log.info("The model is in %s", folder.model)
