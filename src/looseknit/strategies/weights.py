"""A model's trainable parameters, seen as one vector."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

_SWAP_PIECE = 1 << 16
PADDING = 256
"""The vector's length is a multiple of this, so that codecs see whole blocks."""


class Weights:
    """Copies between the parameters and flat vectors of float32, or float64 if any of them is.

    The parameters keep their own storage, dtype and device, so the user's code sees no change.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters = list(parameters)
        # Not `detach`: a worker that waits in `job.mean` mixes, and may call `backward` after.
        self._tensors = [_real(parameter.data) for parameter in self.parameters]
        double = any(tensor.dtype == torch.float64 for tensor in self._tensors)
        self.count = sum(tensor.numel() for tensor in self._tensors)
        self.scratch = torch.zeros(
            math.ceil(self.count / PADDING) * PADDING,
            dtype=torch.float64 if double else torch.float32,
            device=self._tensors[0].device,
        )
        """The one working vector, which `read` fills and any step may overwrite."""
        self._strides = [dense_strides(tensor) for tensor in self._tensors]
        self._views = self._views_of(self.scratch)

    def read(self) -> Tensor:
        for view, tensor in zip(self._views, self._current(), strict=True):
            view.copy_(tensor)
        return self.scratch

    def write(self, vector: Tensor) -> None:
        for tensor, view in zip(self._current(), self._views_for(vector), strict=True):
            tensor.copy_(view)

    def add(self, vector: Tensor) -> None:
        """The sum is taken in the vector's precision, and rounded once."""
        for tensor, view in zip(self._current(), self._views_for(vector), strict=True):
            tensor.add_(view.to(tensor.device))

    def are_finite(self) -> bool:
        sums = [tensor.sum(dtype=self.scratch.dtype) for tensor in self._current()]
        return bool(torch.stack([each.to(self.scratch.device) for each in sums]).sum().isfinite())

    def distance(self) -> float:
        """From the parameters to `scratch`, over its length."""
        gaps = [torch.dist(ours.to(theirs), theirs) for ours, theirs in self._pieces()]
        return float(torch.stack(gaps).norm() / self.scratch.norm().clamp(min=1e-30))

    def swap(self) -> None:
        """Exchange the parameters with `scratch`."""
        for ours, theirs in self._pieces():
            held = ours.clone()
            ours.copy_(theirs)
            theirs.copy_(held)

    def _pieces(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Of the parameters and of `scratch`, small enough to need no third copy of the whole."""
        for tensor, view in zip(self._current(), self._views, strict=True):
            rows = max(1, _SWAP_PIECE // max(1, math.prod(tensor.shape[1:])))
            pieces = (torch.atleast_1d(whole).split(rows) for whole in (tensor, view))
            yield from zip(*pieces, strict=True)

    def _current(self) -> list[Tensor]:
        # Some optimizers and loops assign to `.data`, which moves a parameter's storage.
        for index, parameter in enumerate(self.parameters):
            if parameter.data_ptr() != self._tensors[index].data_ptr():
                self._tensors[index] = _real(parameter.data)
        return self._tensors

    def _views_for(self, vector: Tensor) -> list[Tensor]:
        return self._views if vector is self.scratch else self._views_of(vector)

    def _views_of(self, vector: Tensor) -> list[Tensor]:
        pieces = vector[: self.count].split([tensor.numel() for tensor in self._tensors])
        return [
            piece.as_strided(tensor.shape, strides)
            for piece, tensor, strides in zip(pieces, self._tensors, self._strides, strict=True)
        ]


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Views keep their tensor's order in memory, so that channels-last copies are straight."""
    return torch.empty_like(tensor, device="meta").stride()


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
