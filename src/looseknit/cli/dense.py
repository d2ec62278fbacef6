"""`looseknit train` for the dense tasks: image, text, and a user's own."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from pydantic import BaseModel

from looseknit.cli.logs import leave_data_warnings_to_first_worker
from looseknit.cli.options import (
    FaultOptions,
    ImageOptions,
    LaunchOptions,
    LoopOptions,
    MachineOptions,
    StrategyOptions,
    TextOptions,
)
from looseknit.cli.workers import run_training
from looseknit.cluster.fault_settings import FaultSettings
from looseknit.errors import UsageError, unknown_name
from looseknit.federated.options import OF_TRAINING
from looseknit.launching.settings import LaunchSettings
from looseknit.runs.folder import RunFolder
from looseknit.tasks.image.settings import ImageSettings
from looseknit.tasks.settings import TaskSettings
from looseknit.tasks.text.settings import TextSettings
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
    given = _Given(data, val, out, config, overwrite, json, arguments, launching)
    given.train("image", [images], loop, mixing, faults, machine)


def text(
    *data: str,
    out: str,
    val: list[str] | None = None,
    config: str | None = None,
    overwrite: bool = False,
    json: bool = False,
    launching: LaunchOptions = LaunchSettings(),
    texts: TextOptions = TextSettings(),
    loop: LoopOptions = LoopSettings(),
    mixing: StrategyOptions = StrategySettings(),
    faults: FaultOptions = FaultSettings(),
    machine: MachineOptions = MachineSettings(),
    arguments: Annotated[list[str], Parameter(parse=False)],
) -> None:
    """Train a text classifier. The same command on an unfinished run resumes it.

    Args:
        data: Tables, JSON Lines, files of text with files of labels beside them, or their folders.
        out: The run folder to write.
        val: Data to score after each epoch. Default: the val or test file in DATA's folder.
        config: A TOML file of the options below, or the recipe `albert`. Options given here win.
        overwrite: Replace the run that is in --out.
        json: Print the summary as one JSON object.
    """
    if not data:
        raise UsageError("Name the data to train on: files, folders or patterns.")
    given = _Given(data, val, out, config, overwrite, json, arguments, launching)
    given.train("text", [texts], loop, mixing, faults, machine)


def own(
    task: str,
    /,
    *data: str,
    out: str,
    val: list[str] | None = None,
    config: str | None = None,
    overwrite: bool = False,
    json: bool = False,
    launching: LaunchOptions = LaunchSettings(),
    loop: LoopOptions = LoopSettings(),
    mixing: StrategyOptions = StrategySettings(),
    faults: FaultOptions = FaultSettings(),
    machine: MachineOptions = MachineSettings(),
    arguments: Annotated[list[str], Parameter(parse=False)],
) -> None:
    """Train a model for a task, and write a run folder. The options here are for your own task.

    Args:
        task: One of the commands above, or a `looseknit.Task` as file.py:object.
        data: What the task's `read` is given.
        out: The run folder to write.
        val: Data to score after each epoch.
        config: A TOML file of the options below. Options given here win.
        overwrite: Replace the run that is in --out.
        json: Print the summary as one JSON object.
    """
    if ".py" not in task:
        raise unknown_name("task", task, ["image", "text", "fm", "file.py:object"])
    given = _Given(data, val, out, config, overwrite, json, arguments, launching)
    given.train(task, [], loop, mixing, faults, machine)


@dataclass
class _Given:
    data: tuple[str, ...]
    val: list[str] | None
    out: str
    config: str | None
    overwrite: bool
    json: bool
    arguments: list[str]
    launching: LaunchSettings

    def train(
        self,
        task: str,
        of_task: list[BaseModel],
        loop: LoopSettings,
        mixing: StrategySettings,
        faults: FaultSettings,
        machine: MachineSettings,
    ) -> None:
        kinds = [type(given) for given in (*of_task, loop, mixing, faults, machine)]
        file = ConfigFile(self.config, kinds, idle=OF_TRAINING if task != "image" else ())
        command: dict[str, Any] = {"data": list(self.data), "val": self.val or []}
        # Other tasks have defaults of their own, so they must know what the user left open.
        for settings in (*of_task, loop, mixing):
            command |= file.under(settings).model_dump(
                exclude_none=True, exclude_unset=task != "image"
            )
        if task == "image":
            file.under(loop).check()
        else:
            command["task"] = task
        folder, launching = RunFolder.at(self.out), self.launching
        work = DenseTraining(
            folder, command, launching, file.under(faults), file.under(machine)
        ).work
        run_training(work, folder, command, launching, self.arguments, self.json, self.overwrite)


@dataclass
class DenseTraining:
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
        from looseknit.tasks.registry import prepare
        from looseknit.training.train import train

        leave_data_warnings_to_first_worker()
        command, faults, machine = self.command, self.faults, self.machine
        data, val = ([self._locate(name) for name in command[key]] for key in ("data", "val"))
        paths = {
            key: self._locate(command[key]) for key in command.keys() & {"labels", "vocab", "model"}
        }
        remembered = faults.model_dump(exclude_unset=True) | machine.model_dump(exclude_unset=True)
        remembered["workers"] = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        remembered["directory"] = str(self.directory.absolute())
        prepared = prepare(
            command.get("task", "image"), over(command | paths, TaskSettings()), data, val
        )
        loop = over(command, LoopSettings()).with_defaults(prepared.task.defaults())
        loop.check()
        return train(
            prepared,
            loop,
            over(command, StrategySettings()),
            faults,
            machine,
            Run(self.folder, command, machine=remembered, overwrite=overwrite),
            self.launching.min_workers,
        )

    def _locate(self, data: str) -> str:
        elsewhere = self.directory.absolute() != Path.cwd() and (self.directory / data).exists()
        return str(self.directory / data) if elsewhere else data
