"""A finished run, opened to evaluate or to predict."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import safetensors
import safetensors.torch
from pydantic import ValidationError

from looseknit.errors import UsageError
from looseknit.files.paths import reading
from looseknit.progress import showing_progress
from looseknit.runs.folder import RunFolder
from looseknit.tasks.registry import restore_task
from looseknit.tasks.task import Examples, in_brief
from looseknit.tasks.text.settings import TextColumns
from looseknit.training.devices import choose_device, loader_options
from looseknit.training.evaluation import batches_in_order, outputs_of, score
from looseknit.training.settings import MachineSettings

log = logging.getLogger(__name__)

_BATCH_SIZE = 64


class Trained:
    def __init__(
        self,
        folder: RunFolder,
        machine: MachineSettings,
        own: str | None = None,
        columns: TextColumns | None = None,
    ) -> None:
        self._machine, self._device = machine, choose_device(machine.device)
        try:
            self._task = restore_task(folder.read_config()["task"], folder.read_text, own)
        except ValidationError as error:
            raise UsageError(f"{folder.config} is damaged at {error.errors()[0]['loc']}.") from None
        self._task.use_columns(columns or TextColumns())
        folder.require_model()
        self._model = self._task.build_model().to(self._device)
        try:
            with reading(folder.model) as file:
                self._model.load_state_dict(safetensors.torch.load(file.read()))
        except (safetensors.SafetensorError, RuntimeError):
            raise UsageError(f"{folder.model} is damaged, or is another run's.") from None

    def evaluate(self, data: Sequence[str]) -> dict[str, float]:
        return score(self._task, self._model, self._batches(self._task.read(data, labelled=True)))

    def predict(self, data: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Rows in the order of the input."""
        examples = self._task.read(data, labelled=False)
        outputs = outputs_of(self._model, self._batches(examples))
        rows = (row for batch, _ in outputs for row in self._task.predictions(batch))
        return ({"input": examples.name(index)} | row for index, row in enumerate(rows))

    def _batches(self, examples: Examples) -> Iterator[Any]:
        log.info("Reading %s.", in_brief(examples))
        options = loader_options(examples, self._machine, self._device)
        with showing_progress() as show:
            for number, batch in enumerate(batches_in_order(examples, _BATCH_SIZE, **options)):
                show(number * _BATCH_SIZE / len(examples), "reading")
                yield batch
