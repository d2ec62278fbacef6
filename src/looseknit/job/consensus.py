"""The one model that the workers stand for: the mean of their weights and buffers."""

import hashlib

import torch
from torch import Tensor

from looseknit.cluster.collectives import Read, all_mean, all_sum, broadcast
from looseknit.cluster.group import Group
from looseknit.errors import UsageError
from looseknit.job.agreement import describe_tensor, differences
from looseknit.job.last_mean import LastMean
from looseknit.replica import Replica, Weights
from looseknit.replica.checks import checksum

Buffers = dict[str, Tensor]

_FAST = 20e6
"""Bytes a second. A mean that came faster is not worth a trip to the disk."""


class Consensus:
    """Every worker calls each method at once. What is already equal on all is not sent."""

    def __init__(self, replica: Replica, group: Group) -> None:
        self._replica, self._weights, self._group = replica, replica.weights, group
        self._last = LastMean()

    def close(self) -> None:
        self._last.close()

    def start_from_first_worker(self) -> None:
        weights = self._weights
        if self._compare(weights.read, 1.0)[0]:
            broadcast(self._group, weights.fragments, weights.read, weights.write)
        first = self._group.id == self._group.members[0]
        self._replica.swap_buffers(self.mean_buffers(float(first)))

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

    def mean_buffers(self, weight: float = 1.0) -> Buffers:
        """For those that differ: the weighted mean, or for integers the first worker's value."""
        if self._group.alone:
            return {}
        buffers = self._replica.buffers()
        if not self._replica.has_sound_buffers():
            weight = 0.0
        workers = self._group.barrier(
            {
                "weight": weight,
                "kinds": {name: describe_tensor(buffer) for name, buffer in buffers.items()},
                "checksums": {name: checksum([buffer]) for name, buffer in buffers.items()},
            }
        )
        if listed := differences({rank: worker["kinds"] for rank, worker in workers.items()}):
            raise UsageError(
                f"The workers' buffers cannot be averaged:{listed}\n"
                "Register such buffers with persistent=False."
            )
        names = [n for n in buffers if len({w["checksums"][n] for w in workers.values()}) > 1]
        weights = {rank: worker["weight"] for rank, worker in workers.items()}
        if not names or not any(weights.values()):
            return {}
        return self._combine({name: buffers[name] for name in names}, weights)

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
        """A name for the members' (x, w), empty if all are equal; and whether all have its mean."""
        if self._group.alone:
            return "", False
        ours = f"{checksum(map(read, self._weights.fragments))} {w}"
        said = self._group.barrier([ours, self._last.source])
        marks = {worker: mark for worker, (mark, _) in said.items()}
        if len(set(marks.values())) == 1:
            return "", False
        source = hashlib.sha256(str(marks).encode()).hexdigest()[:16]
        return source, all(kept == source for _, kept in said.values())

    def _combine(self, buffers: Buffers, weights: dict[int, float]) -> Buffers:
        by_dtype: dict[torch.dtype, Buffers] = {}
        for name, buffer in buffers.items():
            by_dtype.setdefault(_wide_dtype(buffer), {})[name] = buffer

        def contribute() -> list[Tensor]:
            members, own = self._group.members, self._group.id
            counted = {w: weights[w] for w in members if weights[w]} or dict.fromkeys(members, 1.0)
            first, part = own == next(iter(counted)), counted.get(own, 0) / sum(counted.values())
            vectors = []
            for dtype, alike in by_dtype.items():
                vector = torch.cat([b.detach().flatten().to("cpu", dtype) for b in alike.values()])
                share = int(first) if dtype == torch.int64 else part
                vectors.append(vector.mul_(share) if share else vector.zero_())
            return vectors

        combined = {}
        for alike, vector in zip(by_dtype.values(), all_sum(self._group, contribute), strict=True):
            pieces = vector.split([buffer.numel() for buffer in alike.values()])
            for (name, buffer), piece in zip(alike.items(), pieces, strict=True):
                combined[name] = piece.view(buffer.shape)
        return combined


def _wide_dtype(buffer: Tensor) -> torch.dtype:
    if buffer.is_complex():
        return torch.complex128
    return torch.float64 if buffer.is_floating_point() else torch.int64
