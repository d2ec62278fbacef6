"""A client's examples, and the quickest way to make batches of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import TensorDataset

from looseknit.job.data.batches import WholeBatches
from looseknit.tasks.own import OwnExamples
from looseknit.tasks.task import Examples

Indices = NDArray[np.int64]


@dataclass
class ClientExamples:
    """A simulated client's share of all the data."""

    whole: Examples
    indices: Indices
    source: str = "a client"
    streamed: bool = False

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.whole[int(self.indices[index])]

    def name(self, index: int) -> str:
        return self.whole.name(int(self.indices[index]))


@dataclass
class _Rows(WholeBatches):
    source: Any
    indices: Indices

    def __len__(self) -> int:
        return len(self.indices)

    def batch(self, indices: Sequence[int]) -> Any:
        rows = self.indices[list(indices)]
        if isinstance(self.source, WholeBatches):
            return self.source.batch(rows.tolist())
        return [tensor[torch.from_numpy(rows)] for tensor in self.source.tensors]


def in_whole_batches(examples: Examples) -> Any:
    """For `IndexedBatches`, which otherwise seeds three generators for each example."""
    whole, indices = examples, np.arange(len(examples))
    if isinstance(examples, ClientExamples):
        whole, indices = examples.whole, examples.indices
    source = whole.dataset if isinstance(whole, OwnExamples) else whole
    draws_nothing = type(source) is TensorDataset or isinstance(source, WholeBatches)
    return _Rows(source, indices) if draws_nothing else examples
