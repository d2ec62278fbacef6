"""A model's trainable parameters, or one worker's part of them, seen as one vector."""

import bisect
import itertools
import random
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from looseknit.replica.fragments import as_real, dense_strides, fragments_of, local, views_of

_PADDING = 256
_SAMPLED = 64


class Weights:
    """The vector is never built: any span of it is copied from, or to, the parameters.

    They keep their own storage, dtype and device, so the user's code sees no change. Each lies in
    the vector in its order in memory, so that channels-last copies are straight.
    """

    def __init__(self, parameters: Iterable[Tensor], label: str = "") -> None:
        """`label` tells it from the vectors that the job mixed before."""
        self.parameters, self.label = list(parameters), label
        # Not `detach`: a worker that waits in `job.mean` mixes, and may call `backward` after.
        self._tensors = [as_real(local(parameter).data) for parameter in self.parameters]
        self._strides = [dense_strides(tensor) for tensor in self._tensors]
        self._orders = [sorted(range(len(s)), key=lambda dim: -s[dim]) for s in self._strides]
        self._starts = [0, *itertools.accumulate(tensor.numel() for tensor in self._tensors)]
        double = any(tensor.dtype == torch.float64 for tensor in self._tensors)
        self.dtype = torch.float64 if double else torch.float32
        self.device = self._tensors[0].device
        self.count = self._starts[-1]
        self.fragments = fragments_of(self.count)
        """Spans that cover the vector, each short enough to copy freely."""

    def tensors(self) -> list[Tensor]:
        """The parameters' storage as it is now, with complex numbers as pairs of real ones."""
        return [self.tensor(index) for index in range(len(self.parameters))]

    def read(self, span: slice, out: Tensor | None = None) -> Tensor:
        """A copy of that span."""
        if out is None:
            out = torch.empty(span.stop - span.start, dtype=self.dtype, device=self.device)
        for ours, theirs in self._pair(span, out):
            theirs.copy_(ours)
        return out

    def write(self, span: slice, values: Tensor) -> None:
        for ours, theirs in self._pair(span, values):
            ours.copy_(theirs)

    def add(self, span: slice, values: Tensor) -> None:
        """The sum is taken in the precision of `values`, and rounded once."""
        for ours, theirs in self._pair(span, values):
            ours.add_(theirs.to(ours.device))

    def flat(self) -> Tensor:
        """A whole copy, for an algorithm that keeps one. Zeros pad it, as checkpoints have it."""
        length = self.count + -self.count % _PADDING
        vector = torch.zeros(length, dtype=self.dtype, device=self.device)
        self.read(slice(0, self.count), out=vector)
        return vector

    def blank(self) -> "Weights":
        """Room for a whole copy in `dtype`, with the same shapes and spans.

        It is one block for each device: many small ones would stay in the heap once they are freed.
        """
        tensors, rooms = self.tensors(), {}
        for device in {tensor.device for tensor in tensors}:
            sizes = [tensor.numel() for tensor in tensors if tensor.device == device]
            block = torch.empty(sum(sizes), dtype=self.dtype, device=device)
            rooms[device] = iter(block.split(sizes))
        return Weights(
            next(rooms[tensor.device]).as_strided(tensor.shape, strides)
            for tensor, strides in zip(tensors, self._strides, strict=True)
        )

    def swap(self, other: "Weights") -> None:
        for fragment in self.fragments:
            ours = self.read(fragment)
            self.write(fragment, other.read(fragment))
            other.write(fragment, ours)

    def norm(self) -> Tensor:
        """On `device`. It is not finite if a weight is not, or if its square overflows."""
        norms = torch._foreach_norm(self.tensors(), 2, dtype=self.dtype)
        norm: Tensor = torch.linalg.vector_norm(torch.stack([n.to(self.device) for n in norms]))
        return norm

    def sample(self) -> Tensor:
        """A few weights, from the same places in any model of this size."""
        if self.count <= _SAMPLED:
            return self.read(slice(0, self.count))
        places = random.Random(0).sample(range(self.count), _SAMPLED)
        return torch.cat([self.read(slice(place, place + 1)) for place in places])

    def tensor(self, index: int) -> Tensor:
        # Some optimizers and loops assign to `.data`, which moves a parameter's storage.
        if (own := local(self.parameters[index])).data_ptr() != self._tensors[index].data_ptr():
            self._tensors[index] = as_real(own.data)
        return self._tensors[index]

    def _pair(self, span: slice, values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of the parameters in that span, each with its part of `values`."""
        starts, done = self._starts, 0
        first, end = bisect.bisect_right(starts, span.start), bisect.bisect_left(starts, span.stop)
        for index in range(first - 1, end):
            tensor, start = self.tensor(index).permute(self._orders[index]), starts[index]
            within = max(span.start - start, 0), min(span.stop - start, tensor.numel())
            for view in views_of(tensor, *within):
                yield view, values[done : done + view.numel()].view(view.shape)
                done += view.numel()
