"""`looseknit difacto`."""

import logging
import sys
import tempfile
from typing import IO, TYPE_CHECKING

from looseknit.cli.fm import checked, run_fm
from looseknit.cluster.fault_settings import FaultSettings
from looseknit.files.endings import require_ending
from looseknit.files.outputs import claiming
from looseknit.files.paths import find_files, replacing
from looseknit.fm.settings import InputSettings, ResourceSettings
from looseknit.launching.settings import LaunchSettings
from looseknit.runs.folder import RunFolder
from looseknit.runs.session import Session

if TYPE_CHECKING:
    from looseknit.fm.difacto.keys import Predict, Train

log = logging.getLogger(__name__)


def difacto(*settings: str) -> None:
    """Run one of DiFacto's command lines or config files, with its defaults.

    Args:
        settings: Such as data_in=train.svm V_dim=8 batch_size=100 model_out=run, or argfile=x.conf.
    """
    from looseknit.fm.difacto import arguments, keys

    given = keys.translate(arguments.read_arguments(settings))
    resources = ResourceSettings(threads=given.num_threads or None)
    if isinstance(given, keys.Train):
        _train(given, resources.model_copy(update={"cache": given.data_cache or None}))
    elif isinstance(given, keys.Predict):
        _predict(given, resources.thread_count())
    elif isinstance(given, keys.Convert):
        from looseknit.fm.difacto.convert import convert

        convert(given, resources.thread_count())


def _train(given: "Train", resources: ResourceSettings) -> None:
    if given.model_out:
        folder, launching = RunFolder.at(given.model_out), LaunchSettings()
        command = checked(given.command(), folder)
        run_fm(folder, command, resources, FaultSettings(), launching, [], False, given.overwrite)
        return
    from looseknit.fm.training import Training

    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder.at(scratch)
        command = checked(given.command(), folder)
        Training(Session(folder, command.as_json()), command, resources, FaultSettings()).run()
    log.info("The model was not kept. To keep it, add model_out=FOLDER.")


def _predict(given: "Predict", threads: int) -> None:
    from looseknit.fm.trained import opened

    folder, out = RunFolder.at(given.model_in), given.pred_out or given.data_out

    def write(file: IO[str]) -> None:
        with opened(folder, InputSettings(format=given.data_format), threads) as model:
            for (predictions,) in model.predict([given.data_in], keep=[]):
                file.writelines(f"{prediction!s}\n" for prediction in predictions)

    if not out:
        return write(sys.stdout)
    path = folder.outside(out, find_files([given.data_in]))
    require_ending(path, "a number a line", ".txt", ".csv", ".tsv")
    with (
        claiming(path, "predictions", given.overwrite, "overwrite=1"),
        replacing(path) as draft,
        draft.open("w", encoding="utf-8") as file,
    ):
        write(file)
    log.info("The predictions are in %s", out)
