"""Under differential privacy, the buffers that training does not change get no noise."""

import copy

import torch
from torch import nn

from looseknit.errors import UsageError, quoted
from looseknit.federated.layout import State, state_of
from looseknit.tasks.task import Examples
from looseknit.training.evaluation import batches_in_order


def buffers_in(model: nn.Module) -> list[str]:
    saved = state_of(model)
    return [name for name, _ in model.named_buffers() if name in saved]


def constant_buffers(model: nn.Module, public: Examples | None) -> list[str]:
    """All but running statistics, and what a batch of `public` data is seen to change."""
    layers = (m for m in model.modules() if isinstance(m, nn.modules.batchnorm._NormBase))
    running = {buffer for layer in layers for buffer in layer.buffers()}
    names = [name for name in buffers_in(model) if model.get_buffer(name) not in running]
    if not names or not public or len(public) < 2:
        return names
    trial, device = copy.deepcopy(model).train(), next(model.parameters()).device
    trial(next(batches_in_order(public, 8))[0].to(device))
    return [n for n in names if _are_equal(model.get_buffer(n), trial.get_buffer(n))]


def require_constant(names: list[str], after: State, before: State, by_example: bool) -> None:
    for name in names:
        if after[name].is_floating_point() and not _are_equal(after[name], before[name]):
            remedy = (
                "which --dp-unit example cannot hide. Use a model without it."
                if by_example
                else "which the server could not foresee. Give it --val, and start again."
            )
            raise UsageError(f"Training changes the buffer {quoted(name)}, {remedy}")


def _are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    same_shape = one.shape == other.shape
    return same_shape and torch.allclose(one.cpu(), other.cpu(), 0, 0, equal_nan=True)
