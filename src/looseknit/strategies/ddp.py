"""DistributedDataParallel for any model that it can train, with no option for the user to find."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _find_tensors

from looseknit.errors import UsageError

Reduce = Callable[[None, dist.GradBucket], Future[Tensor]]

_reductions: weakref.WeakKeyDictionary[Any, Reduce] = weakref.WeakKeyDictionary()


class AdaptiveDDP(DistributedDataParallel):
    """It looks for unused parameters, unless its first graph has a reentrant checkpoint.

    The parameters within one of those are hidden from the graph, and would pass for unused. When
    a parameter is unfrozen, it sets itself up again and calls `on_thaw`.
    """

    def __init__(
        self,
        model: nn.Module,
        group: dist.ProcessGroup,
        reduce: Reduce,
        on_thaw: Callable[[], None] = lambda: None,
    ) -> None:
        self._set_up(model, group, reduce, finds_unused=True)
        self._on_thaw, self.was_called = on_thaw, False

    def forward(self, *inputs: Any, **options: Any) -> Any:
        self.was_called = True
        if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self._frozen):
            self._set_up_again(finds_unused=True)
            self._on_thaw()
        return super().forward(*inputs, **options)

    def _set_up(self, model: nn.Module, group: Any, reduce: Reduce, finds_unused: bool) -> None:
        super().__init__(
            model,
            process_group=group,
            init_sync=False,  # it would send frozen weights
            forward_sync_buffers=False,  # it would hang a worker that validates for longer
            find_unused_parameters=finds_unused,
        )
        self.register_comm_hook(None, _as_hook(reduce))
        self._reduce, self._has_seen_a_graph = reduce, not finds_unused
        self._frozen = [
            parameter for parameter in model.parameters() if not parameter.requires_grad
        ]

    def _set_up_again(self, finds_unused: bool) -> None:
        syncs = self.require_backward_grad_sync
        self._remove_autograd_hooks()
        self._set_up(self.module, self.process_group, self._reduce, finds_unused)
        self.require_backward_grad_sync = syncs

    def _post_forward(self, output: Any) -> Any:
        if not self._has_seen_a_graph and torch.is_grad_enabled():
            self._has_seen_a_graph = True
            if _has_reentrant_checkpoint(output):
                self._set_up_again(finds_unused=False)
                self.reducer.prepare_for_forward()
        return super()._post_forward(output)


@contextmanager
def reducing_by(ddp: DistributedDataParallel, reduce: Reduce) -> Iterator[None]:
    """For the user's own. A hook cannot be taken off, so afterwards ours does as DDP would."""
    if ddp not in _reductions:
        if ddp._comm_hooks:
            raise UsageError("allreduce sets DDP's hook itself. Leave register_comm_hook out.")
        own = weakref.ref(ddp)
        ddp.register_comm_hook(None, _as_hook(lambda _, bucket: _reductions[own()](None, bucket)))
    _reductions[ddp], group = reduce, ddp.process_group
    try:
        yield
    finally:
        _reductions[ddp] = lambda _, bucket: allreduce_hook(group, bucket)


def _as_hook(reduce: Reduce) -> Reduce:
    """DDP checks a hook's annotations."""

    def hook(state: None, bucket: dist.GradBucket) -> Future[Tensor]:
        return reduce(state, bucket)

    return hook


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
