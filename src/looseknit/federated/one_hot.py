"""Layers over one-hot or bag-of-words inputs. They are tables of embeddings in all but name.

A column of such a weight changes only if its word is used. Nothing in a model tells words from
pixels, so the data must: a rarely lit pixel has a lit neighbour, and a rare word stands alone.
"""

import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from looseknit.errors import quoted
from looseknit.federated.client_examples import in_whole_batches
from looseknit.federated.embeddings import FEWEST_WORDS, refuse_to_show_words
from looseknit.job.data.batches import IndexedBatches
from looseknit.tasks.task import Examples

_SAMPLED, _BATCH, _RARE = 128, 8, 0.1
_PRODUCTS = ("linear", "matmul", "__matmul__", "mm", "_sparse_mm")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_AXIS_OF_WORDS = dict.fromkeys((*_PRODUCTS, *_RECURRENT, "layer_norm", "rms_norm"), -1)
_AXIS_OF_WORDS |= {"conv1d": 1, "batch_norm": 1}
_STANCE = threading.Lock()  # the compiler's is the whole process's, and sites may be threads


def require_no_one_hot(model: nn.Module, examples: Examples, deployed: bool) -> None:
    count, device = min(len(examples), _SAMPLED), next(model.parameters()).device
    rows = np.linspace(0, len(examples) - 1, count).astype(int)
    plan = [(0, part.tolist()) for part in np.array_split(rows, max(count // _BATCH, 1))]
    first_layers = _FirstLayers(model.eval())
    for _, (inputs, _) in IndexedBatches(in_whole_batches(examples)).read(0, plan):
        with _STANCE, torch.no_grad(), torch.compiler.set_stance("force_eager"), first_layers:
            model(inputs.to(device))
    for (name, _), batches in first_layers.inputs.items():
        if are_words(torch.cat(batches)):
            danger = (
                f"{quoted(name)} takes one-hot or bag-of-words inputs, and the columns that change "
                "would show each site which words or codes the others have."
            )
            return refuse_to_show_words(danger, "Start the server with", deployed)


def are_words(rows: Tensor) -> bool:
    """Whether many columns are rare, and those that few rows use are mostly used alone."""
    # A word that is absent is not 0 if the inputs have been centred.
    used = rows != torch.cat([rows, torch.zeros_like(rows[:1])]).median(dim=0).values
    uses, padded = used.sum(dim=0), nn.functional.pad(used, (1, 1))
    alone = (used & ~padded[:, :-2] & ~padded[:, 2:]).sum(dim=0)
    rare, seldom = uses <= _RARE * len(rows), (uses > 0) & (2 * uses <= len(rows) + 1)
    return bool(rare.sum() >= FEWEST_WORDS and (alone / uses)[seldom].mean() > 0.5)


class _FirstLayers(TorchFunctionMode):
    """Keeps rows of the data that trained weights multiply before any other weight has."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.inputs = defaultdict[tuple[str, int], list[Tensor]](list)
        """By the weight's name and the rows' length."""
        self._random = torch.Generator().manual_seed(0)
        self._names = WeakIdKeyDictionary()  # of all that depends on a weight: "" unless it is one
        for name, weight in model.named_parameters():
            self._names[weight] = name * weight.requires_grad

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, given = function(*args, **kwargs or {}), _tensors([args, *(kwargs or {}).values()])
        names = [self._names.get(tensor) for tensor in given]
        if all(name is None for name in names):
            return result
        for tensor in _tensors(result):
            self._names.setdefault(tensor, names[0] if all(names) else "")
        axis = _AXIS_OF_WORDS.get(getattr(function, "__name__", ""))
        name = next(filter(None, names), "")
        if axis and name and names[0] is None and given[0].numel():
            rows = given[0].to_dense().movedim(axis, -1)
            rows = rows.reshape(-1, rows.shape[-1])
            kept = torch.randperm(len(rows), generator=self._random)[: 2 * _BATCH]
            self.inputs[name, rows.shape[1]].append(rows[kept].real.float().cpu())
        return result


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if isinstance(value, Tensor) else []
