"""Batch norm's running statistics, kept clear of a batch that overflowed.

A loss scaler skips such a batch's step, but its forward pass has spoilt the statistics for good.
"""

import torch
from torch import Tensor, nn


class RunningStatistics:
    def __init__(self, model: nn.Module) -> None:
        layers = (m for m in model.modules() if isinstance(m, nn.modules.batchnorm._NormBase))
        self._layers = [layer for layer in layers if layer.running_var is not None]
        self._finite: Tensor | None = None
        self.repair()

    def repair(self) -> None:
        """If any is not finite, all go back to the last call's. It never waits for a GPU."""
        pairs = ((layer.running_mean, layer.running_var) for layer in self._layers)
        # Through `data`, as a graph that is waiting for `backward` may hold them.
        tensors = [tensor.data for pair in pairs for tensor in pair if tensor is not None]
        if not tensors:
            return
        now = torch.cat([tensor.to(tensors[0].device) for tensor in tensors])
        if self._finite is not None and self._finite.shape == now.shape:
            now = torch.where(now.isfinite().all(), now, self._finite.to(now.device))
            torch._foreach_copy_(tensors, now.split([len(tensor) for tensor in tensors]))
        self._finite = now
