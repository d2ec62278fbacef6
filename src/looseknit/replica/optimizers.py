"""A loop's optimizers, with any that they wrap, as accelerate's and sharpness-aware ones do."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from looseknit.replica.packing import load


class Optimizers:
    def __init__(self, given: Sequence[Optimizer]) -> None:
        self.given = list(given)
        self.nests = [list(_nest(optimizer, ())) for optimizer in given]
        """Each that was given, and then those within it."""
        self.all = list({id(each): each for each in itertools.chain(*self.nests)}.values())
        self.innermost = [each for each in self.all if not any(_within(each))]
        states = {id(getattr(each, "state", each)): each for each in reversed(self.all)}
        self.stateful = [each for each in self.all if each in states.values()]
        """A wrapper that shares another's state speaks for both."""

    @property
    def kind(self) -> str:
        return ", ".join(type(optimizer).__name__ for optimizer in self.given)

    def groups(self) -> Iterator[dict[str, Any]]:
        return itertools.chain.from_iterable(each.param_groups for each in self.given)

    def parameters(self) -> Iterator[Tensor]:
        return itertools.chain.from_iterable(group["params"] for group in self.groups())

    def state_tensors(self) -> Iterator[Tensor]:
        for state in (s for each in self.stateful for s in getattr(each, "state", {}).values()):
            values = state.values() if isinstance(state, dict) else [state]
            yield from (value for value in values if isinstance(value, Tensor))

    def state_dicts(self) -> list[dict[str, Any]]:
        return [optimizer.state_dict() for optimizer in self.stateful]

    def load(self, saved: Sequence[Mapping[str, Any]]) -> None:
        with self._keeping_shared_parts():
            for optimizer, state in zip(self.stateful, saved, strict=False):
                _load(optimizer, state)

    @contextmanager
    def _keeping_shared_parts(self) -> Iterator[None]:
        """Loading makes new groups, and a schedule would then reach the wrapper's alone."""
        wrapping = [vars(each) for nest in self.nests for each in nest if len(nest) > 1]
        before = [(own, own.get("param_groups"), own.get("state")) for own in wrapping]
        yield
        for own, groups, state in before:
            if groups is not None and own["param_groups"] is not groups:
                for group, loaded in zip(groups, own["param_groups"], strict=True):
                    group.update(loaded)
                own["param_groups"] = groups
            if state is not None and own["state"] is not state:
                state.clear()
                state.update(own["state"])
                own["state"] = state


def _load(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    """Each tensor is read to where it will stay, so `load_state_dict` has nothing to copy."""
    if not {"state", "param_groups"} <= saved.keys():
        return optimizer.load_state_dict(load(saved))
    keys = (key for group in saved["param_groups"] for key in group["params"])
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    devices = {key: p.device for key, p in zip(keys, parameters, strict=False)}
    own = optimizer.state_dict()["state"]
    state = {k: load(item, own.get(k), devices.get(k)) for k, item in saved["state"].items()}
    optimizer.load_state_dict(load({**saved, "state": None}) | {"state": state})


def _nest(optimizer: Optimizer, outer: tuple[Optimizer, ...]) -> Iterator[Optimizer]:
    yield optimizer
    for inner in _within(optimizer):
        if inner not in outer:
            yield from _nest(inner, (*outer, optimizer))


def _within(optimizer: Optimizer) -> Iterator[Optimizer]:
    for name, value in vars(optimizer).items():
        if name not in ("state", "param_groups"):
            values = value.values() if isinstance(value, dict) else value
            for item in values if isinstance(value, dict | list | tuple) else [value]:
                if isinstance(item, Optimizer) and item is not optimizer:
                    yield item
