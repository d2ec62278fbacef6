"""`looseknit evaluate`, `predict` and `export`."""

import json as json_module
import logging
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter
from pydantic import BaseModel

from looseknit.cli.fm import require_whole_team
from looseknit.cli.options.dense import MachineOptions, ReadingOptions, TrackOutputOptions
from looseknit.cli.options.fm import InputOptions, ThreadOptions
from looseknit.cli.options.shared import LaunchOptions, refuse, unfit
from looseknit.cli.workers import launch_again, needs_launcher
from looseknit.errors import UsageError
from looseknit.federated.options import values_of
from looseknit.files.endings import require_ending
from looseknit.files.outputs import claiming, claiming_folder
from looseknit.files.paths import find_files, locate
from looseknit.files.tables import require_table_name, write_records
from looseknit.fm.command import is_fm
from looseknit.fm.settings import InputSettings, ThreadSettings
from looseknit.launching.settings import LaunchSettings
from looseknit.runs.folder import RunFolder
from looseknit.tasks.settings import ReadingSettings
from looseknit.tasks.tracks.settings import TrackOutput
from looseknit.training.settings import MachineSettings

log = logging.getLogger(__name__)


def evaluate(
    run: str,
    /,
    *data: str,
    json: bool = False,
    overwrite: bool = False,
    task: str | None = None,
    columns: ReadingOptions = ReadingSettings(),
    forecasts: TrackOutputOptions = TrackOutput(),
    machine: MachineOptions = MachineSettings(),
    reading: InputOptions = InputSettings(),
    threads: ThreadOptions = ThreadSettings(),
    launching: LaunchOptions = LaunchSettings(),
    arguments: Annotated[list[str], Parameter(parse=False)],
) -> None:
    """Score a run's model on labelled data.

    Args:
        run: The folder that training wrote.
        data: As for training. Of images with a held-out part, that part is scored.
        json: Print the scores as one JSON object.
        overwrite: Let --plot replace a file that is not an earlier plot.
        task: For a run of your own task: its file.py:object.
    """
    folder = RunFolder.at(run)
    if not _is_fm(folder, data, task, [machine, columns, forecasts], reading, threads, launching):
        from looseknit.training.evaluation import in_words
        from looseknit.training.trained import Trained

        with _claiming_plot(folder, data, forecasts, overwrite):
            metrics = Trained(folder, machine, task, values_of(columns, forecasts)).evaluate(data)
        print(json_module.dumps(metrics) if json else in_words(metrics))
    elif needs_launcher(launching):
        launch_again(arguments, launching, prefix_logs=False)
    else:
        from looseknit.fm import scores, trained

        with trained.opened(folder, reading, threads.thread_count()) as model:
            metrics = model.evaluate(data)
            if model.is_leader:
                print(json_module.dumps(metrics) if json else scores.in_words(metrics), flush=True)


def predict(
    run: str,
    /,
    *data: str,
    out: str,
    overwrite: bool = False,
    keep: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    task: str | None = None,
    columns: ReadingOptions = ReadingSettings(),
    forecasts: TrackOutputOptions = TrackOutput(),
    machine: MachineOptions = MachineSettings(),
    reading: InputOptions = InputSettings(),
    threads: ThreadOptions = ThreadSettings(),
    launching: LaunchOptions = LaunchSettings(),
    arguments: Annotated[list[str], Parameter(parse=False)],
) -> None:
    """Write a run's predictions, a row for each example, or for each point of a forecast.

    Args:
        run: The folder that training wrote.
        data: As for training, and for images also single files. It needs no labels.
        out: The file to write: .csv, .tsv, .jsonl or .json, perhaps with .gz after it.
        overwrite: Replace a file that is not earlier predictions, as they were written.
        keep: Columns of a table to copy beside the predictions, such as its ids.
        task: For a run of your own task: its file.py:object.
    """
    folder, count = RunFolder.at(run), None
    require_table_name(path := folder.outside(out, map(locate, data)))
    if not _is_fm(folder, data, task, [machine, columns, forecasts], reading, threads, launching):
        from looseknit.training.trained import Trained

        with (
            _claiming_plot(folder, data, forecasts, overwrite),
            claiming(path, "predictions", overwrite),
        ):
            dense = Trained(folder, machine, task, values_of(columns, forecasts))
            count = write_records(path, dense.predict(data, keep or []))
    elif needs_launcher(launching):
        launch_again(arguments, launching, prefix_logs=False)
    else:
        from looseknit.fm import trained

        with trained.opened(folder, reading, threads.thread_count()) as model:
            path = folder.outside(out, find_files(data) if model.is_leader else [])
            with claiming(path, "predictions", overwrite) if model.is_leader else nullcontext():
                count = model.write_predictions(data, keep or [], path)
    if count is not None:
        log.info("%s rows of predictions are in %s", f"{count:,}", out)


def export(
    run: str,
    /,
    *,
    to: Literal["safetensors", "transformers", "text", "npz"],
    out: str,
    overwrite: bool = False,
) -> None:
    """Write a run's model in another format.

    Args:
        run: The folder that training wrote.
        to: For your own loop and every task but fm, safetensors is the model's state dict. For
            text and lm, transformers is a folder that from_pretrained loads. For fm, text has a
            line for each feature. For the GRUs of tracks, npz holds their arrays.
        out: The file or folder to write.
        overwrite: Replace what is not an earlier export, as it was written.
    """
    folder = RunFolder.at(run)
    if not is_fm(config := folder.read_config()):
        from looseknit.training.state_dict_export import export_without_model
        from looseknit.training.trained import Trained

        is_users = config["task"].get("name") in ("own", None)
        if is_users and to != "safetensors":
            raise UsageError(f"Only your own code can build {run}'s model. Give --to safetensors.")
        with _claiming_export(path := folder.outside(out), to, overwrite):
            if is_users:
                export_without_model(folder, path)
            else:
                Trained(folder, MachineSettings(device="cpu")).export(to, path)
    elif to == "text":
        from looseknit.fm.export import export_text

        with _claiming_export(path := folder.outside(out), to, overwrite):
            export_text(folder, path)
    else:
        raise UsageError(f"{run} is a factorization machine. Give --to text.")
    log.info("The model is in %s", out)


def _claiming_export(path: Path, to: str, overwrite: bool) -> AbstractContextManager[None]:
    if to != "transformers":
        require_ending(
            path, f"the model as {to}", *([".txt", ".tsv"] if to == "text" else [f".{to}"])
        )
        return claiming(path, "export", overwrite)
    if path.is_dir() and RunFolder(path).command() is not None:  # the files' names are the same
        raise UsageError(f"{path} holds a run, which an export would ruin. Name another folder.")
    return claiming_folder(path, "export", overwrite)


def _claiming_plot(
    folder: RunFolder, data: tuple[str, ...], forecasts: TrackOutput, overwrite: bool
) -> AbstractContextManager[None]:
    if not forecasts.plot:
        return nullcontext()
    return claiming(folder.outside(forecasts.plot, map(locate, data)), "plot", overwrite)


def _is_fm(
    folder: RunFolder,
    data: tuple[str, ...],
    task: str | None,
    dense: list[BaseModel],
    reading: InputSettings,
    threads: ThreadSettings,
    launching: LaunchSettings,
) -> bool:
    """Refuses what does not fit the run, before torch or Numba loads."""
    if not data:
        raise UsageError("Name the data after the run folder.")
    sparse = is_fm(folder.read_config())
    refuse(folder.path, sparse, *(dense if sparse else [reading, threads, launching]))
    if sparse and task:
        raise unfit("task", folder.path, sparse)
    require_whole_team(launching)
    return sparse
