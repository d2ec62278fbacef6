"""`looseknit train` for the dense tasks: image, text, lm, table, tracks, and a user's own."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from pydantic import BaseModel

from looseknit.cli.logs import leave_data_warnings_to_first_worker
from looseknit.cli.options.dense import (
    ImageOptions,
    LmOptions,
    LoopOptions,
    MachineOptions,
    StrategyOptions,
    TableOptions,
    TextOptions,
    TrackOptions,
)
from looseknit.cli.options.shared import FaultOptions, LaunchOptions, NewRun, RunOptions
from looseknit.cli.workers import run_training
from looseknit.cluster.fault_settings import FaultSettings
from looseknit.cluster.reports import own_replica_size
from looseknit.errors import UsageError, unknown_name
from looseknit.federated.options import OF_TRAINING
from looseknit.launching.settings import LaunchSettings
from looseknit.runs.session import Session
from looseknit.tasks.image.settings import ImageSettings, is_pretrained
from looseknit.tasks.lm.settings import LmSettings
from looseknit.tasks.settings import BUILT_IN, TaskSettings
from looseknit.tasks.table.settings import TableSettings
from looseknit.tasks.text.settings import TextSettings
from looseknit.tasks.tracks.settings import TrackSettings
from looseknit.training.config_file import ConfigFile, over
from looseknit.training.settings import LoopSettings, MachineSettings, StrategySettings

_PATHS = {"labels", "vocab", "model", "init_from"}


def image(
    *data: str,
    run: RunOptions,
    val: list[str] | None = None,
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
        val: Data to score after each epoch. Default: the val/ or test/ beside DATA's train/.
    """
    if not data:
        raise UsageError('Name the data to train on: a folder, an IDX file, or "digits".')
    given = _Given(data, val, run, arguments, launching)
    given.train("image", [images], loop, mixing, faults, machine)


def text(
    *data: str,
    run: RunOptions,
    val: list[str] | None = None,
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
        val: Data to score after each epoch. Default: the val or test file in DATA's folder.
    """
    if not data:
        raise UsageError("Name the data to train on: files, folders or patterns.")
    given = _Given(data, val, run, arguments, launching)
    given.train("text", [texts], loop, mixing, faults, machine)


def lm(
    *data: str,
    run: RunOptions,
    val: list[str] | None = None,
    launching: LaunchOptions = LaunchSettings(),
    of_lm: LmOptions = LmSettings(),
    loop: LoopOptions = LoopSettings(),
    mixing: StrategyOptions = StrategySettings(),
    faults: FaultOptions = FaultSettings(),
    machine: MachineOptions = MachineSettings(),
    arguments: Annotated[list[str], Parameter(parse=False)],
) -> None:
    """Train a language model. The same command on an unfinished run resumes it.

    Args:
        data: Plain text; JSON Lines or Parquet with text, or with prompt and completion; or
            their folders.
        val: Data to score at the end. Default: the val or test files in DATA's folder.
    """
    if not data:
        raise UsageError("Name the data to train on: files, folders or patterns.")
    given = _Given(data, val, run, arguments, launching)
    given.train("lm", [of_lm], loop, mixing, faults, machine)


def table(
    *data: str,
    run: RunOptions,
    val: list[str] | None = None,
    launching: LaunchOptions = LaunchSettings(),
    of_table: TableOptions = TableSettings(),
    loop: LoopOptions = LoopSettings(),
    mixing: StrategyOptions = StrategySettings(),
    faults: FaultOptions = FaultSettings(),
    machine: MachineOptions = MachineSettings(),
    arguments: Annotated[list[str], Parameter(parse=False)],
) -> None:
    """Predict a table's column from its others. The same command on an unfinished run resumes it.

    Args:
        data: CSV or Parquet files of numbers, categories, dates and gaps, or their folders.
        val: Data to score after each epoch. Default: the val or test file in DATA's folder.
    """
    if not data:
        raise UsageError("Name the data to train on: files, folders or patterns.")
    given = _Given(data, val, run, arguments, launching)
    given.train("table", [of_table], loop, mixing, faults, machine)


def tracks(
    *data: str,
    run: RunOptions,
    val: list[str] | None = None,
    launching: LaunchOptions = LaunchSettings(),
    of_tracks: TrackOptions = TrackSettings(),
    loop: LoopOptions = LoopSettings(),
    mixing: StrategyOptions = StrategySettings(),
    faults: FaultOptions = FaultSettings(),
    machine: MachineOptions = MachineSettings(),
    arguments: Annotated[list[str], Parameter(parse=False)],
) -> None:
    """Train a forecaster of trajectories. The same command on an unfinished run resumes it.

    Args:
        data: Stanford Drone annotations, ETH/UCY or TrajNet text, TrajNet++ ndjson, tables of
            frame, id, x and y, or their folders. Each file is a scene.
        val: Data to score after each epoch. Default: the val or test part of DATA's folder.
    """
    if not data:
        raise UsageError("Name the data to train on: files, folders or patterns.")
    given = _Given(data, val, run, arguments, launching)
    given.train("tracks", [of_tracks], loop, mixing, faults, machine)


def own(
    task: str,
    /,
    *data: str,
    run: RunOptions,
    val: list[str] | None = None,
    launching: LaunchOptions = LaunchSettings(),
    loop: LoopOptions = LoopSettings(),
    mixing: StrategyOptions = StrategySettings(),
    faults: FaultOptions = FaultSettings(),
    machine: MachineOptions = MachineSettings(),
    arguments: Annotated[list[str], Parameter(parse=False)],
) -> None:
    """Train a model for a task, and write a run folder. The options here are for your own task.

    Args:
        task: image, text, lm, table, tracks or fm, each of which has its own --help; or a
            `looseknit.Task` as file.py:object.
        data: What the task's `read` is given.
        val: Data to score after each epoch.
    """
    if ".py" not in task:
        raise unknown_name("task", task, [*BUILT_IN, "fm", "file.py:object"])
    given = _Given(data, val, run, arguments, launching)
    given.train(task, [], loop, mixing, faults, machine)


@dataclass
class _Given:
    data: tuple[str, ...]
    val: list[str] | None
    run: NewRun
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
        file = ConfigFile(self.run.config, kinds, idle=OF_TRAINING if task != "image" else ())
        command: dict[str, Any] = {"data": list(self.data), "val": self.val or []}
        # A task with defaults of its own must know what the user left open.
        has_defaults = task != "image" or is_pretrained(dict(file.under(of_task[0]))["model"])
        for settings in (*of_task, loop, mixing):
            command |= file.under(settings).model_dump(
                exclude_none=True, exclude_unset=has_defaults
            )
        file.under(loop).check_given(file.under(mixing))
        if not has_defaults:
            file.under(loop).check()
        if task != "image":
            command["task"] = task
        run, launching = self.run, self.launching
        if command.get("shard") and launching.replica_size == 1:
            raise UsageError("--shard has no effect without --replica-size.")
        work = DenseTraining(launching, file.under(faults), file.under(machine)).work
        session = Session(run.folder(), command, run.overwrite)
        run_training(work, session, launching, self.arguments, run.json)


@dataclass
class DenseTraining:
    launching: LaunchSettings
    faults: FaultSettings
    machine: MachineSettings
    directory: Path = Path()
    """Where the data's paths were given from."""

    def work(self, session: Session) -> bool:
        from looseknit.job.run import Run
        from looseknit.tasks.registry import prepare
        from looseknit.training.train import train

        leave_data_warnings_to_first_worker()
        command, faults, machine = session.command, self.faults, self.machine
        data, val = ([self._locate(name) for name in command[key]] for key in ("data", "val"))
        paths = {key: self._locate(command[key]) for key in command.keys() & _PATHS}
        remembered = faults.model_dump(exclude_unset=True) | machine.model_dump(exclude_unset=True)
        remembered["workers"] = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if (size := own_replica_size()) > 1:
            remembered["replica_size"] = size
        if (hosts := self.launching.hosts + self.launching.join) > 1:
            remembered["hosts"] = hosts
        remembered["directory"] = str(self.directory.absolute())
        begun = folder.read_config()["task"] if (folder := session.unfinished()) else None
        prepared = prepare(
            command.get("task", "image"), over(command | paths, TaskSettings()), data, val, begun
        )
        loop = over(command, LoopSettings()).with_defaults(prepared.task.defaults())
        loop.check()
        return train(
            prepared,
            loop,
            over(command, StrategySettings()),
            faults,
            machine,
            Run(session, machine=remembered),
            self.launching.min_workers,
        )

    def _locate(self, data: str) -> str:
        elsewhere = self.directory.absolute() != Path.cwd() and (self.directory / data).exists()
        return str(self.directory / data) if elsewhere else data
