"""`looseknit train image`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from looseknit.cli.logs import leave_data_warnings_to_first_worker
from looseknit.cli.options import (
    FaultOptions,
    ImageOptions,
    LaunchOptions,
    LoopOptions,
    MachineOptions,
    StrategyOptions,
)
from looseknit.cli.workers import run_training
from looseknit.cluster.fault_settings import FaultSettings
from looseknit.errors import UsageError
from looseknit.launching.settings import LaunchSettings
from looseknit.runs.folder import RunFolder
from looseknit.tasks.image.settings import ImageSettings
from looseknit.training.config_file import ConfigFile, over
from looseknit.training.settings import LoopSettings, MachineSettings, StrategySettings


def image(
    *data: str,
    out: str,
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
    folder = RunFolder.at(out)
    training = ImageTraining(folder, command, launching, file.under(faults), file.under(machine))
    run_training(training.work, folder, command, launching, arguments, json, overwrite)


@dataclass
class ImageTraining:
    folder: RunFolder
    command: dict[str, Any]
    """All that makes it this run and no other."""
    launching: LaunchSettings
    faults: FaultSettings
    machine: MachineSettings
    directory: Path = Path()
    """Where the data's paths were given from."""

    def work(self, overwrite: bool) -> bool:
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
