"""A model's tensors, and their places in an update, which is one vector of changes."""

import itertools
import math
from collections.abc import Container
from typing import NamedTuple

import torch
from torch import Tensor, nn

from looseknit.errors import UsageError
from looseknit.federated.messages import form

State = dict[str, Tensor]


def state_of(model: nn.Module) -> State:
    """The tensors themselves. One that is tied to another comes once."""
    saved = model.state_dict().keys()
    tensors = itertools.chain(model.named_parameters(), model.named_buffers())
    return {name: tensor.detach() for name, tensor in tensors if name in saved}


def load_state(target: State, source: State) -> None:
    for name, tensor in target.items():
        tensor.copy_(source[name])


def as_real(tensor: Tensor) -> Tensor:
    """A view in which a complex number is two real ones."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def frozen_in(model: nn.Module) -> list[str]:
    return [name for name, parameter in model.named_parameters() if not parameter.requires_grad]


def shapes_of(state: State) -> dict[str, str]:
    return {name: form(tensor.dtype, tensor.shape) for name, tensor in state.items()}


def subtract(after: Tensor, before: Tensor, out: Tensor) -> None:
    new, old = as_real(after).cpu(), as_real(before).cpu()
    if new.dtype != torch.float32:
        new, old = new.double(), old.double()
    if not math.isfinite(torch.sub(new, old, out=out).sum()):
        out.masked_fill_(new == old, 0)  # a mask may be infinite, and stay so


class TensorSlot(NamedTuple):
    name: str
    shape: torch.Size
    span: slice


class Layout:
    """The trainable parameters come first, then the buffers."""

    def __init__(self, model: nn.Module, private: bool, constant: Container[str] = ()) -> None:
        """If `private`, integer buffers stay out: a count of batches would fill the clip."""
        state = {name: as_real(tensor) for name, tensor in state_of(model).items()}
        trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        if not trained:
            raise UsageError("The model has nothing to train: all of its parameters are frozen.")
        buffers = [
            name
            for name, _ in model.named_buffers()
            if name in state
            and name not in constant
            and (state[name].is_floating_point() or not private)
        ]
        ends = list(itertools.accumulate((state[n].numel() for n in trained + buffers), initial=0))
        spans = itertools.starmap(slice, itertools.pairwise(ends))
        self.entries = [
            TensorSlot(n, state[n].shape, s) for n, s in zip(trained + buffers, spans, strict=True)
        ]
        self.trained, self.buffers = self.entries[: len(trained)], self.entries[len(trained) :]
        self.parameters, self.size = ends[len(trained)], ends[-1]
        """How many numbers the parameters have, and all of it has."""

    def parts(self, vector: Tensor) -> State:
        return {name: vector[span].view(shape) for name, shape, span in self.entries}

    def subtract(self, after: State, before: State, out: Tensor) -> None:
        for slot in self.entries:
            subtract(after[slot.name], before[slot.name], out[slot.span].view(slot.shape))

    def add(self, state: State, change: Tensor) -> None:
        """Each tensor keeps its dtype."""
        for name, part in self.parts(change).items():
            tensor, part = as_real(state[name]), part.to(state[name].device)
            if tensor.is_floating_point():
                tensor.add_(part)
            else:
                tensor.copy_(tensor + part.double().round())
