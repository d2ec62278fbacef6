"""`looseknit train fm`."""

from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from looseknit.cli.options.fm import ColumnOptions, InputOptions, LearningOptions, ResourceOptions
from looseknit.cli.options.shared import FaultOptions, LaunchOptions, RunOptions
from looseknit.cli.workers import run_training
from looseknit.cluster.fault_settings import FaultSettings
from looseknit.errors import UsageError
from looseknit.fm.command import Command, continuing
from looseknit.fm.settings import ColumnSettings, InputSettings, LearningSettings, ResourceSettings
from looseknit.launching.settings import LaunchSettings
from looseknit.runs.folder import RunFolder
from looseknit.runs.session import Session
from looseknit.training.config_file import ConfigFile

train = App(name="train")
"""With this task alone."""


@train.command
def fm(
    *data: str,
    run: RunOptions,
    val: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    init_from: str | None = None,
    reading: InputOptions = InputSettings(),
    columns: ColumnOptions = ColumnSettings(),
    learning: LearningOptions = LearningSettings(),
    resources: ResourceOptions = ResourceSettings(),
    launching: LaunchOptions = LaunchSettings(),
    faults: FaultOptions = FaultSettings(),
    arguments: Annotated[list[str], Parameter(parse=False)],
) -> None:
    """Train a factorization machine. The same command on an unfinished run resumes it.

    Args:
        data: Files, folders, patterns or URLs, plain or compressed.
        val: Data to score after each epoch. Default: rows set aside from DATA.
        init_from: A run to update with new rows, or to train further. Options that are left out
            are as they were there.
    """
    if not data:
        raise UsageError("Name the data to train on: files, folders or patterns.")
    file = ConfigFile(
        run.config, [type(s) for s in (reading, columns, learning, resources, faults)]
    )
    command = Command(
        data=list(data),
        val=val or [],
        init_from=init_from,
        input=file.under(reading),
        columns=file.under(columns),
        learning=file.under(learning),
    )
    if val and command.learning.val_share is not None:
        raise UsageError("--val-share has no effect with --val. Give one of them.")
    folder, resources, faults = run.folder(), file.under(resources), file.under(faults)
    command = checked(command, folder)
    run_fm(folder, command, resources, faults, launching, arguments, run.json, run.overwrite)


def checked(command: Command, folder: RunFolder) -> Command:
    """With what it takes over from `init_from`."""
    if command.init_from:
        earlier = RunFolder.at(command.init_from)
        if earlier.path.resolve() == folder.path.resolve():
            raise UsageError(f"{folder.path} is the run to go on from. Write to another folder.")
        # Whether the earlier share applies is known only once the rows are: see `fm.training_plan`.
        given = {"val_share": command.learning.val_share}
        command = continuing(command, earlier)
        command.learning = command.learning.model_copy(update=given)
    command.learning.check()
    return command


def run_fm(
    folder: RunFolder,
    command: Command,
    resources: ResourceSettings,
    faults: FaultSettings,
    launching: LaunchSettings,
    arguments: list[str],
    json: bool,
    overwrite: bool = False,
    directory: Path = Path(),
) -> None:
    def work(session: Session) -> bool:
        from looseknit.fm.training import Training

        return Training(session, command, resources, faults, directory).run()

    require_whole_team(launching)
    if resources.max_delay and command.learning.solver != "sgd":
        raise UsageError(f"--max-delay has no effect with --solver {command.learning.solver}.")
    run_training(work, Session(folder, command.as_json(), overwrite), launching, arguments, json)


def require_whole_team(launching: LaunchSettings) -> None:
    if launching.replica_size > 1:
        raise UsageError("Leave --replica-size out: all workers of fm hold one model together.")
    if launching.join or launching.min_workers:
        raise UsageError(
            f"Leave {'--join' if launching.join else '--min-workers'} out: each worker of fm holds "
            "part of the model. To change their number, stop the job and resume it."
        )
