"""The one model that the workers stand for: the mean of their weights and buffers."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from looseknit.cluster.cluster import Cluster
from looseknit.errors import UsageError
from looseknit.job.agreement import checksum, describe_tensor, differences, saved_buffers
from looseknit.strategies.weights import Weights

Buffers = dict[str, Tensor]


class Consensus:
    """Every worker calls each method at once. What is already equal on all is not sent."""

    def __init__(self, model: nn.Module, weights: Weights, cluster: Cluster) -> None:
        self.model, self.weights, self._cluster = model, weights, cluster

    def start_from_first_worker(self) -> None:
        if self._cluster.roster.alone:
            return
        if self._differs(self.weights.read(), 1.0):
            self._cluster.collectives.broadcast(self.weights.read)
            self.weights.write(self.weights.scratch)
        first = self._cluster.id == self._cluster.roster.members[0]
        self.swap_buffers(self.mean_buffers(float(first)))

    def mean_weights(self, contribute: Callable[[], tuple[Tensor, float]]) -> None:
        """Leaves the mean in the weights' scratch vector."""
        x, w = contribute()
        if not self._cluster.roster.alone and self._differs(x, w):
            self._cluster.collectives.mean(contribute)
            self._cluster.roster.meter.distance = float(f"{self.weights.distance():.4g}")
        else:
            x.div_(w)

    def mean_buffers(self, weight: float = 1.0) -> Buffers:
        """For those that differ: the weighted mean, or for integers the first worker's value."""
        if self._cluster.roster.alone:
            return {}
        buffers = saved_buffers(self.model)
        if any(buffer.isnan().any() for buffer in buffers.values()):  # after an overflow
            weight = 0.0
        workers = self._cluster.roster.meet(
            {
                "weight": weight,
                "kinds": {name: describe_tensor(buffer) for name, buffer in buffers.items()},
                "checksums": {name: checksum(buffer) for name, buffer in buffers.items()},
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

    def swap_buffers(self, values: Buffers) -> Buffers:
        """Put these values in the model, and return the ones that they replace."""
        replaced = {}
        for name, value in values.items():
            buffer = self.model.get_buffer(name).detach()
            replaced[name] = buffer.clone()
            buffer.copy_(value)
        return replaced

    def _differs(self, x: Tensor, w: float) -> bool:
        return len(set(self._cluster.roster.meet(f"{checksum(x)} {w}").values())) > 1

    def _combine(self, buffers: Buffers, weights: dict[int, float]) -> Buffers:
        by_dtype: dict[torch.dtype, Buffers] = {}
        for name, buffer in buffers.items():
            by_dtype.setdefault(_wide_dtype(buffer), {})[name] = buffer

        def contribute() -> list[Tensor]:
            members, own = self._cluster.roster.members, self._cluster.id
            counted = {w: weights[w] for w in members if weights[w]} or dict.fromkeys(members, 1.0)
            first, part = own == next(iter(counted)), counted.get(own, 0) / sum(counted.values())
            vectors = []
            for dtype, group in by_dtype.items():
                vector = torch.cat([b.detach().flatten().to("cpu", dtype) for b in group.values()])
                share = int(first) if dtype == torch.int64 else part
                vectors.append(vector.mul_(share) if share else vector.zero_())
            return vectors

        combined = {}
        for group, vector in zip(
            by_dtype.values(), self._cluster.collectives.sum(contribute), strict=True
        ):
            pieces = vector.split([buffer.numel() for buffer in group.values()])
            for (name, buffer), piece in zip(group.items(), pieces, strict=True):
                combined[name] = piece.view(buffer.shape)
        return combined


def _wide_dtype(buffer: Tensor) -> torch.dtype:
    if buffer.is_complex():
        return torch.complex128
    return torch.float64 if buffer.is_floating_point() else torch.int64
