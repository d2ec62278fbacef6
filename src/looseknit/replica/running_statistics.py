"""Batch norm's running statistics, kept clear of a batch that overflowed.

A loss scaler skips such a batch's step, but its forward pass has spoilt the statistics for good.
"""

import torch
from torch import Tensor, nn

_MOST_OVERFLOWS = 10


class RunningStatistics:
    def __init__(self, model: nn.Module) -> None:
        layers = (m for m in model.modules() if isinstance(m, nn.modules.batchnorm._NormBase))
        self._layers = [layer for layer in layers if layer.running_var is not None]
        self._finite: Tensor | None = None
        self._overflows: Tensor | int = 0  # steps in a row
        self.repair()

    def are_stale(self) -> bool:
        return bool(self._overflows >= _MOST_OVERFLOWS)

    def after_step(self) -> None:
        self._overflows = (self._overflows + 1) * self.repair()

    def repair(self) -> Tensor | bool:
        """If any is not finite, all go back to the last call's. Returns whether they did, and
        never waits for a GPU."""
        pairs = ((layer.running_mean, layer.running_var) for layer in self._layers)
        # Through `data`, as a graph that is waiting for `backward` may hold them.
        tensors = [tensor.data for pair in pairs for tensor in pair if tensor is not None]
        if not tensors:
            return False
        now = torch.cat([tensor.to(tensors[0].device) for tensor in tensors])
        spoilt = ~now.isfinite().all()
        if self._finite is not None and self._finite.shape == now.shape:
            now = torch.where(spoilt, self._finite.to(now.device), now)
            torch._foreach_copy_(tensors, now.split([len(tensor) for tensor in tensors]))
        self._finite = now
        return spoilt
