"""A model's tensors, and their places in an update, which is one vector of changes."""

import itertools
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


def shapes_of(state: State) -> dict[str, str]:
    return {name: form(tensor.dtype, tensor.shape) for name, tensor in state.items()}


class TensorSlot(NamedTuple):
    name: str
    shape: torch.Size
    span: slice


class Layout:
    """The trainable parameters come first, then the buffers."""

    def __init__(self, model: nn.Module, private: bool) -> None:
        """If `private`, integer buffers stay out: a count of batches would fill the clip."""
        state = state_of(model)
        trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        if not trained:
            raise UsageError("The model has nothing to train: no parameter requires a gradient.")
        buffers = [
            name
            for name, buffer in model.named_buffers()
            if name in state and (buffer.is_floating_point() or not private)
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
        for name, part in self.parts(out).items():
            new, old = after[name].cpu(), before[name].cpu()
            if new.dtype != torch.float32:
                new, old = new.double(), old.double()
            torch.sub(new, old, out=part)
        for name, _, span in self.buffers:  # a mask may be infinite, and stay so
            out[span].masked_fill_((after[name].cpu() == before[name].cpu()).flatten(), 0)

    def add(self, state: State, change: Tensor) -> None:
        """Each tensor keeps its dtype."""
        for name, part in self.parts(change).items():
            tensor, part = state[name], part.to(state[name].device)
            if tensor.is_floating_point():
                tensor.add_(part)
            else:
                tensor.copy_(tensor + part.double().round())
