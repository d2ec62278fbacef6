"""`looseknit evaluate` and `looseknit predict`."""

import json as json_module
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from looseknit.cli.options import MachineOptions
from looseknit.errors import UsageError
from looseknit.files.tables import write_csv
from looseknit.runs.folder import RunFolder
from looseknit.training.settings import MachineSettings

if TYPE_CHECKING:
    from looseknit.training.trained import Trained

log = logging.getLogger(__name__)


def evaluate(
    run: Path, /, *data: str, json: bool = False, machine: MachineOptions = MachineSettings()
) -> None:
    """Score a run's model on labelled data.

    Args:
        run: The folder that training wrote.
        data: As for training. Of data with a held-out part, that part is scored.
        json: Print the scores as one JSON object.
    """
    metrics = _open(run, data, machine).evaluate(data)
    from looseknit.training.evaluation import in_words

    print(json_module.dumps(metrics) if json else in_words(metrics))


def predict(
    run: Path, /, *data: str, out: Path, machine: MachineOptions = MachineSettings()
) -> None:
    """Write a run's predictions, a row for each example.

    Args:
        run: The folder that training wrote.
        data: Images, folders of them, IDX files or `digits`. They need no labels.
        out: The CSV file to write.
    """
    count = write_csv(out, _open(run, data, machine).predict(data))
    log.info("%s predictions are in %s", f"{count:,}", out)


def _open(run: Path, data: tuple[str, ...], machine: MachineSettings) -> "Trained":
    if not data:
        raise UsageError("Name the data after the run folder.")
    folder = RunFolder(run)
    folder.read_config()  # a wrong folder is refused before torch loads
    from looseknit.training.trained import Trained

    return Trained(folder, machine)
