"""Predicting a table's column, as a `Task`."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from looseknit.errors import UsageError
from looseknit.files.sheet import Sheet, kept_cells
from looseknit.files.splits import files_to_score, find_parts
from looseknit.tasks import roc
from looseknit.tasks.defaults import FOR_TASK
from looseknit.tasks.table.examples import TableExamples, input_size
from looseknit.tasks.table.models import TableModel
from looseknit.tasks.table.rows import read_as_given, sheet_in_memory, sheet_of
from looseknit.tasks.table.settings import TableReading, TableSpec
from looseknit.tasks.task import Examples, FullTask

_LEAST_STEPS, _EPOCHS, _BATCHES = 600, (10, 50), (32, 256)


class TableTask(FullTask):
    """A label that is a number is learned in units of its scale, and reported in its own."""

    scoring_batch_size = 1024
    knows_every_owners_categories = True
    """If so, a file with only unknown ones has written them otherwise."""

    def __init__(self, spec: TableSpec) -> None:
        self.spec, self._given, self._threshold = spec, TableReading(), spec.threshold
        self._classes, self._label = spec.columns.classes, spec.scalings.get(spec.columns.label)
        self._positive = self._classes.index(spec.positive) if spec.positive else None
        every = range(len(self._classes) if len(self._classes) <= roc.MOST_CLASSES else 0)
        self._reported = list(every) if self._positive is None else [self._positive]

    def use_options(self, given: dict[str, Any]) -> None:
        super().use_options({n: given[n] for n in given.keys() - TableReading.model_fields.keys()})
        self._given = TableReading(**given)
        if self._given.threshold and len(self._classes) != 2:
            raise UsageError("--threshold has no effect unless the label has two classes.")
        self._threshold = self._given.threshold or self.spec.threshold

    def describe(self) -> dict[str, Any]:
        return self.spec.model_dump(mode="json")

    def defaults(self) -> dict[str, Any]:
        rows = self.spec.rows
        size = min(max(1 << (rows // 128).bit_length(), _BATCHES[0]), _BATCHES[1])
        epochs = min(max(math.ceil(_LEAST_STEPS * size / rows), _EPOCHS[0]), _EPOCHS[1])
        # Few rows need much decay. It spares the linear part, which the network so falls back on.
        rate, decay, spared = (
            (0.005, 100, ["linear"]) if self.spec.model == "mlp" else (0.03, 5, [])
        )
        decays = dict(
            weight_decay=round(decay / max(rows, 400) ** 0.5, 3), no_decay=["bias", *spared]
        )
        return FOR_TASK["table"] | dict(lr=rate, batch_size=size, epochs=epochs, for_adamw=decays)

    def build_model(self) -> nn.Module:
        prior = torch.tensor(self.spec.shares or [1.0]).log()
        return TableModel(input_size(self.spec), prior, self.spec.model == "linear")

    def read(self, data: Sequence[str], *, labelled: bool) -> TableExamples:
        return self._examples(self._sheets(files_to_score(data, labelled), labelled), labelled)

    def read_training(self, data: Sequence[str], *, at_server: bool = False) -> TableExamples:
        return self._examples(self._sheets(find_parts(data).to_train()))

    def read_held_out(self, data: Sequence[str]) -> TableExamples | None:
        files = find_parts(data).held_out
        return self._examples(self._sheets(files)) if files else None

    def read_by_column(self, data: Sequence[str], name: str) -> tuple[TableExamples, list[str]]:
        sheets = self._sheets(find_parts(data).to_train())
        return self._examples(sheets), [cell for sheet in sheets for cell in sheet.column(name)]

    def examples_of(self, inputs: Any) -> TableExamples:
        return self._examples([sheet_in_memory(inputs)], labelled=False)

    def owners(self, data: Sequence[str]) -> list[str]:
        return list(map(str, find_parts(data).to_train()))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return mse_loss(outputs[:, 0], targets) if self._label else cross_entropy(outputs, targets)

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        if self._label:
            return {"squared_error": (outputs[:, 0] - targets).double().square()}
        said, losses = self._said(outputs), cross_entropy(outputs, targets, reduction="none")
        scores = {"accuracy": said == targets, "logloss": losses}
        if not self._reported:
            return scores
        each = torch.tensor(self._reported, device=outputs.device)
        log_odds = torch.stack([_log_odds(outputs, one) for one in self._reported], dim=1)
        return scores | roc.roc_scores(log_odds, said[:, None] == each, targets[:, None] == each)

    def conclude(self, means: dict[str, float]) -> dict[str, float]:
        if self._label:
            return {"rmse": self._label.scale * math.sqrt(means.get("squared_error", 0))}
        return means

    def predictions(self, outputs: Tensor) -> Iterator[dict[str, Any]]:
        if label := self._label:
            digits = 6 - math.floor(math.log10(label.scale))
            for output in outputs[:, 0].tolist():
                yield {"prediction": round(label.mean + label.scale * output, digits)}
            return
        chances = outputs.double().softmax(dim=1).round(decimals=6).tolist()
        for said, each in zip(self._said(outputs).tolist(), chances, strict=True):
            row = {"prediction": self._classes[said], "probability": each[said]}
            yield row | {f"probability_{self._classes[one]}": each[one] for one in self._reported}

    def rows(self, examples: Examples, outputs: Iterable[Tensor]) -> Iterator[dict[str, Any]]:
        return (row for batch in outputs for row in self.predictions(batch))

    def kept(
        self, data: Sequence[str], names: Sequence[str]
    ) -> Callable[[int, dict[str, Any]], dict[str, str]]:
        return kept_cells(self._sheets(files_to_score(data, False), labelled=False), names)

    def _said(self, outputs: Tensor) -> Tensor:
        if len(self._classes) > 2 or (positive := self._positive) is None:
            return outputs.argmax(dim=1)
        least = math.log(self._threshold / (1 - self._threshold))
        return torch.where(_log_odds(outputs, positive) > least, positive, 1 - positive)

    def _sheets(self, files: Sequence[Path], labelled: bool = True) -> list[Sheet]:
        return [sheet_of(path, self.spec.columns, labelled) for path in files]

    def _examples(self, sheets: Sequence[Sheet], labelled: bool = True) -> TableExamples:
        rows = read_as_given(sheets, self.spec.columns, self._given, labelled)
        return TableExamples(rows, self.spec, self.knows_every_owners_categories)


def _log_odds(outputs: Tensor, of: int) -> Tensor:
    others = torch.cat([outputs[:, :of], outputs[:, of + 1 :]], dim=1)
    return outputs[:, of] - others.logsumexp(dim=1)
