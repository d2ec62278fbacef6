"""DistributedDataParallel for any model that it can train, with no option for the user to find."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _find_tensors

Reduce = Callable[[None, dist.GradBucket], Future[Tensor]]


class AdaptiveDDP(DistributedDataParallel):
    """It looks for unused parameters, unless its first graph has a reentrant checkpoint.

    The parameters within one of those are hidden from the graph, and would pass for unused.
    """

    def __init__(self, model: nn.Module, group: dist.ProcessGroup, reduce: Reduce) -> None:
        self._set_up(model, group, reduce, finds_unused=True)

    def _set_up(self, model: nn.Module, group: Any, reduce: Reduce, finds_unused: bool) -> None:
        super().__init__(
            model,
            process_group=group,
            init_sync=False,  # it would send frozen weights
            forward_sync_buffers=False,  # it would hang a worker that validates for longer
            find_unused_parameters=finds_unused,
        )
        self.register_comm_hook(None, reduce)
        self._reduce, self._has_seen_a_graph = reduce, not finds_unused

    def _post_forward(self, output: Any) -> Any:
        if not self._has_seen_a_graph and torch.is_grad_enabled():
            self._has_seen_a_graph, syncs = True, self.require_backward_grad_sync
            if _has_reentrant_checkpoint(output):
                self._remove_autograd_hooks()
                self._set_up(self.module, self.process_group, self._reduce, finds_unused=False)
                self.require_backward_grad_sync = syncs
                self.reducer.prepare_for_forward()
        return super()._post_forward(output)


def _has_reentrant_checkpoint(output: Any) -> bool:
    nodes, seen = [tensor.grad_fn for tensor in _find_tensors(output)], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            if "CheckpointFunction" in node.name() and _may_train(
                getattr(node, "run_function", None)
            ):
                return True
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    return False


def _may_train(function: Any) -> bool:
    module = getattr(function, "__self__", function)
    return not isinstance(module, nn.Module) or any(p.requires_grad for p in module.parameters())
