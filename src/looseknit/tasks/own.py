"""A user's own `Task`, given as an object or as `file.py:object`."""

import importlib.util
import sys
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from looseknit.errors import UsageError, unknown_name
from looseknit.tasks.task import Examples, FullTask, Task


@dataclass
class OwnExamples:
    dataset: Any
    source: str
    streamed: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.dataset, Sized) or not len(self.dataset):
            raise UsageError(f"There are no examples in {self.source}, or they have no length.")

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.dataset[index]

    def name(self, index: int) -> str:
        return str(index)


@dataclass(frozen=True)
class OwnTask(FullTask):
    task: Task

    def describe(self) -> dict[str, Any]:
        return {"name": "own", "class": type(self.task).__name__}

    def build_model(self) -> nn.Module:
        return self.task.build_model()

    def read(self, data: Sequence[str], *, labelled: bool) -> Examples:
        return OwnExamples(self.task.read(list(data), labelled=labelled), ", ".join(data))

    def examples_of(self, inputs: Any) -> Examples:
        return OwnExamples([(torch.as_tensor(one), 0) for one in inputs], "Python")

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.task.loss(outputs, targets)

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return self.task.scores(outputs, targets)

    def predictions(self, outputs: Tensor) -> Iterator[dict[str, Any]]:
        return self.task.predictions(outputs)


def own_task(given: str | Task) -> OwnTask:
    """The object in a file may be a `Task` or its class."""
    found = _load(given) if isinstance(given, str) else given
    task = found() if isinstance(found, type) and issubclass(found, Task) else found
    if not isinstance(task, Task):
        raise UsageError(f"{given} is not a looseknit.Task. Make it a subclass.")
    if type(task).build_model is Task.build_model:
        raise UsageError(f"{type(task).__name__} has no method build_model. Add one.")
    return OwnTask(task)


def _load(reference: str) -> Any:
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not (path := Path(file)).is_file():
        raise UsageError(f"{reference} is not file.py:object, or there is no such file.")
    spec = importlib.util.spec_from_file_location(f"looseknit_task_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # for the files that it imports
    spec.loader.exec_module(module)
    if not hasattr(module, name):
        public = (key for key in vars(module) if not key.startswith("_"))
        raise UsageError(f"{file}: {unknown_name('object', name, public)}")
    return getattr(module, name)
