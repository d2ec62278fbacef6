"""All that the loop, and a federation, know of a task."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from looseknit.errors import UsageError, option
from looseknit.tasks.lm.settings import Sampling
from looseknit.tasks.roc import roc_scores

Begun = dict[str, Any] | None
"""How a run that resumes described its task. It keeps the defaults that it began with."""


class Examples(Protocol):
    """A map-style dataset of (input, target)."""

    source: str
    """Where they are from, to tell the user."""

    streamed: bool
    """Whether reading one is slow enough to be worth loader processes."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> tuple[Any, Any]: ...

    def name(self, index: int) -> str:
        """What identifies an example in predictions."""


class Task:
    """Your own reader and model, for `looseknit train file.py:Flowers` or for a federation.

    A subclass needs `build_model` and `read`. Unless it also has a `loss`, it classifies.

        class Flowers(looseknit.Task):
            def build_model(self):
                return nn.Linear(4, 3)

            def read(self, data, *, labelled):
                rows = torch.tensor(np.vstack([np.loadtxt(path) for path in data]))
                return TensorDataset(rows[:, :4].float(), rows[:, 4].long())
    """

    def build_model(self) -> nn.Module:
        """A new model, with its first weights. It takes a batch of inputs, as one tensor."""
        raise NotImplementedError

    def read(self, data: Sequence[str], *, labelled: bool) -> Any:
        """A dataset with a length, of (input, target), from the paths in `data`.

        `labelled` is false when it is read only to predict, and then any target will do.
        """
        raise NotImplementedError

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mean loss of a batch, from the model's outputs. By default it is cross-entropy."""
        return cross_entropy(outputs, targets)

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Metrics by name, each with a value for each example. Their means are reported."""
        if type(self).loss is not Task.loss:
            return {"loss": self.loss(outputs, targets).expand(len(targets))}
        return {
            "accuracy": outputs.argmax(dim=1) == targets,
            "logloss": cross_entropy(outputs, targets, reduction="none"),
        }

    @staticmethod
    def binary_scores(log_odds: Tensor, is_positive: Tensor) -> dict[str, Tensor]:
        """Add these to your `scores` to have `auc`, `sensitivity` and `specificity` reported.

        Each argument has a value for each example. Log odds above 0 predict a positive.
        """
        is_binary = ((is_positive == 0) | (is_positive == 1)).all()
        if not log_odds.numel() == is_positive.numel() == len(log_odds) or not is_binary:
            raise UsageError(
                "binary_scores takes one number and one truth value for each example, such as "
                "outputs[:, 1] - outputs[:, 0] and targets == 1."
            )
        log_odds = log_odds.reshape(-1, 1)
        return roc_scores(log_odds, log_odds > 0, is_positive.reshape(-1, 1))

    def predictions(self, outputs: Tensor) -> Iterator[dict[str, Any]]:
        """The row that `looseknit predict` writes for each example of a batch, by column."""
        for numbers in outputs.reshape(len(outputs), -1).tolist():
            yield {f"output{position}": number for position, number in enumerate(numbers)}


class FullTask(Task):
    """What looseknit's own tasks add, and what a user's is given by `OwnTask`."""

    exports_to: tuple[str, ...] = ()
    scoring_batch_size = 64

    def read(self, data: Sequence[str], *, labelled: bool) -> Examples:
        """To score or to predict. Of data with a held-out part, that part."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """As JSON, everything that evaluation and prediction need besides `files` and weights."""
        raise NotImplementedError

    def files(self) -> dict[str, str]:
        """Texts for the run folder, by name."""
        return {}

    def defaults(self) -> dict[str, Any]:
        """Options of training, where the task's differ from the usual ones."""
        return {}

    def first_model(self) -> nn.Module:
        """To train from. Only here may weights be fetched."""
        return self.build_model()

    def use_options(self, given: dict[str, Any]) -> None:
        """Those that a finished model or a client takes, such as the columns of other files."""
        for name in sorted(given):
            raise UsageError(f"{option(name)} has no effect on this task.")

    def read_training(self, data: Sequence[str], *, at_server: bool = False) -> Examples:
        return self.read(data, labelled=True)

    def read_held_out(self, data: Sequence[str]) -> Examples | None:
        """The part of training data that it sets aside itself, such as a val/ folder."""
        return None

    def read_training_to_score(self, data: Sequence[str]) -> Examples:
        """What stands in where nothing is held out."""
        return self.read(data, labelled=True)

    def examples_of(self, inputs: Any) -> Examples:
        """To predict, from what is in memory."""
        raise NotImplementedError

    def owners(self, data: Sequence[str]) -> list[str]:
        """The files or folders in `data` that could each be a client's."""
        return list(data)

    def read_by_column(self, data: Sequence[str], name: str) -> tuple[Examples, Sequence[str]]:
        """The training examples, and that column's cell for each."""
        raise UsageError("--partition-by is for tables. Give --clients, or a path for each client.")

    def conclude(self, means: dict[str, float]) -> dict[str, float]:
        """The figures to report. A score with k numbers an example has the means name.0 to k-1."""
        return means

    def report(self, examples: Examples, outputs: Iterable[Tensor]) -> dict[str, float] | None:
        """For `evaluate`, if the task has more to say than its `scores`."""
        return None

    def rows(self, examples: Examples, outputs: Iterable[Tensor]) -> Iterator[dict[str, Any]]:
        """For `predict`, in the order of the input."""
        rows = (row for batch in outputs for row in self.predictions(batch))
        return ({"input": examples.name(index)} | row for index, row in enumerate(rows))

    def kept(
        self, data: Sequence[str], names: Sequence[str]
    ) -> Callable[[int, dict[str, Any]], dict[str, str]]:
        """For `predict --keep`. It takes one of the `rows` with its number, and gives its cells."""
        raise UsageError("--keep is for tables. The predictions are in the input's order.")

    def generate(self, model: nn.Module, prompt: str, sampling: Sampling) -> Iterator[str]:
        """The text that follows the prompt, in pieces."""
        raise UsageError("Only a run of `train lm` generates text. For this one, use predict.")

    def export(self, model: nn.Module, to: str, out: Path) -> None:
        """In one of `exports_to`."""
        raise NotImplementedError


def predicted_classes(outputs: Tensor, classes: Sequence[str]) -> Iterator[dict[str, Any]]:
    best, probabilities = outputs.argmax(dim=1), outputs.softmax(dim=1).amax(dim=1)
    for number, probability in zip(best.tolist(), probabilities.tolist(), strict=True):
        yield {"prediction": classes[number], "probability": round(probability, 6)}


@dataclass(frozen=True)
class Prepared:
    """A task that has been fitted to its training data."""

    task: FullTask
    train: Examples
    scored: Examples
    held_out: bool
    """If not, `scored` is the training data without augmentation."""
    checksums: list[int]
    """Of the training data, so that a run that resumes can tell if it has changed."""


def in_brief(examples: Examples) -> str:
    return f"{len(examples):,} examples from {examples.source}"
