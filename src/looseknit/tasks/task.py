"""All that the loop knows of a task."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn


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


class Task(Protocol):
    def describe(self) -> dict[str, Any]:
        """As JSON, everything that evaluation and prediction need besides the weights."""

    def build_model(self) -> nn.Module: ...

    def read(self, data: Sequence[str], *, labelled: bool) -> Examples:
        """Examples to score or to predict, read as training read its own."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor: ...

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Each metric for each example. Their means are reported."""

    def predictions(self, outputs: Tensor) -> Iterator[dict[str, Any]]:
        """A row for each example."""


@dataclass(frozen=True)
class Prepared:
    """A task that has been fitted to its training data."""

    task: Task
    train: Examples
    scored: Examples
    held_out: bool
    """If not, `scored` is the training data without augmentation."""
    checksums: list[int]
    """Of the training data, so that a run that resumes can tell if it has changed."""


def in_brief(examples: Examples) -> str:
    return f"{len(examples):,} examples from {examples.source}"
