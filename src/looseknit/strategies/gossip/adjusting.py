"""What gossip does inside an optimizer's step. Schedulers and logs see the user's own settings."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from looseknit.replica import Replica
from looseknit.replica.step_hooks import is_skipping
from looseknit.strategies.gossip.adaptive_rate import Gain, is_adaptive, is_muon
from looseknit.strategies.gossip.momentum import AT_ONCE, Group, Momentum

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@contextmanager
def matching_allreduce(replica: Replica, workers: Callable[[], int]) -> Iterator[None]:
    with ExitStack() as stack:
        for optimizer in filter(is_adaptive, replica.optimizers.innermost):
            stack.enter_context(_adjusting(optimizer, _Step(replica, optimizer, workers)))
        yield


@contextmanager
def _adjusting(optimizer: Optimizer, step: "_Step") -> Iterator[None]:
    with (
        optimizer.register_step_pre_hook(step.before),
        optimizer.register_step_post_hook(step.after) as hook,
        optimizer.register_state_dict_pre_hook(step.restore),
    ):
        # The user's own hooks must find the step whole, and their settings back.
        hooks: Any = optimizer._optimizer_step_post_hooks
        hooks.move_to_end(hook.id, last=False)
        try:
            yield
        finally:
            step.restore()


class _Step:
    def __init__(self, replica: Replica, optimizer: Optimizer, workers: Callable[[], int]) -> None:
        self._optimizer, self._workers = optimizer, workers
        self._gain, self._momentum = Gain(optimizer), Momentum(replica, optimizer)
        self._set_aside: list[tuple[Group, Group]] = []

    @torch.compiler.disable
    def before(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        self._end(taken=False)  # after a step that raised
        if is_skipping(self._optimizer):
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._begin()
            return None

        def then_begin() -> Any:  # the gradients are not there before
            loss = closure()
            self._begin()
            return loss

        if len(args) > 1:
            return (args[0], then_begin, *args[2:]), kwargs
        return args, kwargs | {"closure": then_begin}

    @torch.compiler.disable
    def after(self, *_: object) -> None:
        self._end(taken=True)
        if self._workers() > 1 and not is_skipping(self._optimizer):
            self._gain.measure()

    def restore(self, *_: object) -> None:
        self._end(taken=False)
        self._momentum.restore_moments()

    @torch.compiler.disable
    def _begin(self) -> None:
        self._end(taken=False)  # a closure may be called twice
        if (workers := self._workers()) <= 1:
            self._momentum.restore_moments()
            return
        gain = self._gain.for_workers(workers)
        for group in self._optimizer.param_groups:
            changed = {"lr": group["lr"] * gain}
            decoupled = group.get("decoupled_weight_decay") or is_muon(self._optimizer)
            if decoupled and "weight_decay" in group:  # it is multiplied by the rate
                changed["weight_decay"] = group["weight_decay"] / gain
            if self._momentum.begin_step(group):
                changed["lr"] *= AT_ONCE
                changed |= {"betas": (0.0, group["betas"][1]), "weight_decay": 0.0}
            self._set_aside.append((group, {key: group[key] for key in changed}))
            group.update(changed)

    def _end(self, taken: bool) -> None:
        while self._set_aside:
            group, values = self._set_aside.pop()
            group.update(values)
        self._momentum.end_step(taken)
