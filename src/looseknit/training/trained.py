"""A run, opened to evaluate, to predict, to generate or to export."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import Tensor
from torch.utils.data import default_collate

from looseknit.cluster.devices import choose_device
from looseknit.errors import UsageError
from looseknit.progress import showing_progress
from looseknit.runs.folder import RunFolder
from looseknit.tasks.lm.settings import Sampling
from looseknit.tasks.registry import restore_task
from looseknit.tasks.task import Examples, Task, in_brief
from looseknit.training.devices import loader_options
from looseknit.training.evaluation import batches_in_order, outputs_of, score
from looseknit.training.restoring import restore_model
from looseknit.training.settings import MachineSettings
from looseknit.training.state_dict_export import write_state_dict

log = logging.getLogger(__name__)


def _origin(config: dict[str, Any]) -> str | None:
    """The run's --model, which may be a path from where its command was given."""
    if not isinstance(name := config["command"].get("model"), str):
        return None
    there = Path(config.get("machine", {}).get("directory", ""), name)
    return str(there) if there.exists() else name


class Trained:
    def __init__(
        self,
        folder: RunFolder,
        machine: MachineSettings,
        own: str | Task | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        self._machine, self._device = machine, choose_device(machine.device)
        if not (description := (config := folder.read_config())["task"]):
            raise UsageError(
                f"{folder.path} is from your own loop, so only your code can use it. For its "
                "weights: looseknit export RUN --to safetensors --out FILE"
            )
        try:
            self._task = restore_task(description, folder.read_text, own, _origin(config))
        except ValidationError as error:
            raise UsageError(f"{folder.config} is damaged at {error.errors()[0]['loc']}.") from None
        self._task.use_options(options or {})
        self._model = restore_model(folder, self._task).to(self._device)

    def evaluate(self, data: Sequence[str]) -> dict[str, float]:
        examples = self._task.read(data, labelled=True)
        report = self._task.report(examples, self._outputs(self._batches(examples)))
        return report or score(self._task, self._model, self._batches(examples))

    def predict(self, data: Sequence[str], keep: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
        """Rows in the order of the input, each after the cells to `keep` of its table."""
        cells_of = self._task.kept(data, keep) if keep else lambda *_: {}
        examples = self._task.read(data, labelled=False)
        rows = self._task.rows(examples, self._outputs(self._batches(examples)))
        for number, row in enumerate(rows):
            cells = cells_of(number, row).items()
            yield {f"input_{name}" if name in row else name: cell for name, cell in cells} | row

    def predict_in_memory(self, inputs: Sequence[Any]) -> Iterator[dict[str, Any]]:
        examples = self._task.examples_of(inputs)
        # Not through a loader, which seeds the process's random numbers.
        indices, size = range(len(examples)), self._task.scoring_batch_size
        parts = (indices[first : first + size] for first in indices[::size])
        batches = (default_collate([examples[index] for index in part]) for part in parts)
        return self._task.rows(examples, self._outputs(batches))

    def generate(self, prompt: str, sampling: Sampling) -> Iterator[str]:
        return self._task.generate(self._model, prompt, sampling)

    def export(self, to: str, out: Path) -> None:
        if to == "safetensors":
            write_state_dict(self._model.state_dict(), out)
        elif to in self._task.exports_to:
            self._task.export(self._model, to, out)
        else:
            formats = " or ".join([*self._task.exports_to, "safetensors"])
            raise UsageError(f"--to {to} is for another task. Give --to {formats}.")

    def _outputs(self, batches: Iterable[Any]) -> Iterator[Tensor]:
        return (outputs.cpu() for outputs, _ in outputs_of(self._model, batches))

    def _batches(self, examples: Examples) -> Iterator[Any]:
        log.info("Reading %s.", in_brief(examples))
        options = loader_options(examples, self._machine, self._device)
        size = self._task.scoring_batch_size
        with showing_progress() as show:
            for number, batch in enumerate(batches_in_order(examples, size, **options)):
                show(number * size / len(examples), "reading")
                yield batch
