"""The one model that the workers stand for: the mean of their weights and buffers."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

from looseknit.cluster.collectives import Read, all_mean, broadcast
from looseknit.cluster.group import Group
from looseknit.job.buffer_means import mean_buffers
from looseknit.job.last_mean import LastMean
from looseknit.replica import Replica, Weights
from looseknit.replica.buffers import Tensors
from looseknit.replica.checks import checksum

_FAST = 20e6
"""Bytes a second. A mean that came faster is not worth a trip to the disk."""


class Consensus:
    """Every worker calls each method at once. What is already equal on all is not sent."""

    def __init__(self, replica: Replica, group: Group) -> None:
        self._replica, self._group, self._last = replica, group, LastMean()

    @property
    def _weights(self) -> Weights:
        return self._replica.weights

    def close(self) -> None:
        self._last.close()

    def start_from_first_worker(self) -> None:
        weights = self._weights
        self._replica.start_from_first_sibling()
        if self._compare(weights.read, 1.0)[0]:
            with self._replica.copies.following(from_start=True):
                broadcast(self._group, weights.fragments, weights.read, weights.write)
            self._replica.share_weights(from_start=True)
        first = self._group.id == self._group.members[0]
        self._replica.buffers.swap(self.mean_buffers(float(first)))

    def mean_weights(self, read: Read, w: float, out: Weights) -> None:
        """sum(x) / sum(w) of the members' (x, w). `out` may be the model's own weights."""
        weights = self._weights
        source, all_have_it = self._compare(read, w)
        if not source:
            for fragment in weights.fragments:
                out.write(fragment, read(fragment).div_(w))
        elif all_have_it:
            self._last.copy_to(out)
        else:
            self._last.close()
            began = self._group.now()
            self._send_for_mean(read, w, out)
            slow = self._group.now() - began > weights.count * weights.dtype.itemsize / _FAST
            if slow and out is not weights:
                self._last.keep(out, source)

    def thaw(self, names: Iterable[str]) -> None:
        """Each worker has taken a step of its own with them."""
        self._last.close()
        weights = self._replica.thaw(names)
        all_mean(self._group, weights.fragments, weights.read, weights.write)

    def mean_buffers(self, weight: float = 1.0) -> Tensors:
        return mean_buffers(self._replica, self._group, weight)

    def _send_for_mean(self, read: Read, w: float, out: Weights) -> None:
        weights = self._weights
        # Summed in place: a small tensor kept for each fragment would fragment the heap.
        gap, length = torch.zeros(2, dtype=torch.float64, device=weights.device)

        def write(fragment: slice, mean: Tensor) -> None:
            gap.add_(weights.read(fragment).sub_(mean).norm().square())
            length.add_(mean.norm().square())
            out.write(fragment, mean)

        all_mean(self._group, weights.fragments, read, write, w)
        distance = (gap / length.clamp(min=1e-60)).sqrt()
        self._group.meter.distance = float(f"{float(distance):.4g}")

    def _compare(self, read: Read, w: float) -> tuple[str, bool]:
        """A name for the members' (x, w), empty if all agree; and whether all have its mean."""
        if self._group.alone:
            return "", False
        ours = f"{checksum(map(read, self._weights.fragments))} {w}"
        said = self._group.barrier([ours, self._last.source])
        marks = {worker: mark for worker, (mark, _) in said.items()}
        ranks, size = self._group.agreed.ranks, self._group.siblings.size
        if len({(ranks[worker] % size, mark) for worker, mark in marks.items()}) == size:
            return "", False
        source = hashlib.sha256(str(marks).encode()).hexdigest()[:16]
        return source, all(kept == source for _, kept in said.values())
