"""When a loop's step begins and ends, however many optimizers it has, and whatever wraps them."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.optim import Optimizer

from looseknit.errors import UsageError
from looseknit.replica.optimizers import Optimizers


def is_skipping(optimizer: Optimizer) -> bool:
    """A GradScaler calls a fused optimizer's step after an overflow too, and it does nothing."""
    return bool(getattr(optimizer, "found_inf", False))


@contextmanager
def step_hooks(
    optimizers: Optimizers, before: Callable[[], None], after: Callable[[], None]
) -> Iterator[None]:
    """A step ends when each optimizer has taken one, or when one takes its second.

    Within a wrapper's own step, an inner one does not count: the wrapper may yet move the weights.
    """
    inside: dict[int, int] = {}
    stepped: set[int] = set()

    @torch.compiler.disable
    def begin(nest: int, depth: int, *_: object) -> None:
        if depth > inside.get(nest, depth):
            return
        inside.pop(nest, None)  # left by a step that raised
        if not any(map(is_skipping, optimizers.nests[nest])):
            inside[nest] = depth
            if not stepped:
                before()

    @torch.compiler.disable
    def end(nest: int, depth: int, *_: object) -> None:
        if inside.get(nest) != depth:
            return
        del inside[nest]
        is_again = nest in stepped
        stepped.add(nest)
        if is_whole := len(stepped) == len(optimizers.nests):
            stepped.clear()
        if is_whole or is_again:
            after()

    with ExitStack() as hooks:
        for nest, levels in enumerate(optimizers.nests):
            hooked = [each for each in levels if "_optimizer_step_pre_hooks" in vars(each)]
            if not hooked:
                raise UsageError(
                    f"The step of {type(levels[0]).__name__} cannot be followed: it does not call "
                    "Optimizer.__init__, and holds no optimizer that does."
                )
            for depth, optimizer in enumerate(hooked):
                begun, ended = (functools.partial(hook, nest, depth) for hook in (begin, end))
                hooks.enter_context(optimizer.register_step_pre_hook(begun))
                hooks.enter_context(optimizer.register_step_post_hook(ended))
        yield
