"""A loop's optimizers, with any that they wrap, as accelerate's and sharpness-aware ones do."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from looseknit.replica.packing import Packed, load
from looseknit.replica.shards import is_sharded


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


def add_group_early(optimizer: Optimizer, parameters: list[Tensor]) -> None:
    """For a loop that resumes, and may or may not come to the line that added it."""
    add, ids = optimizer.add_param_group, set(map(id, parameters))
    add({"params": parameters})

    def add_unless_added(group: dict[str, Any]) -> None:
        given = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        if ids != {id(each[1] if isinstance(each, tuple) else each) for each in given}:
            add(group | {"params": given})

    vars(optimizer)["add_param_group"] = add_unless_added


def _load(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    """Each tensor is read to where it will stay, so `load_state_dict` has nothing to copy."""
    if not {"state", "param_groups"} <= saved.keys():
        return optimizer.load_state_dict(load(saved))
    keys = (key for group in saved["param_groups"] for key in group["params"])
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    by_key = dict(zip(keys, parameters, strict=False))
    devices, own = {key: p.device for key, p in by_key.items()}, optimizer.state_dict()["state"]
    for key in (key for key in saved["state"] if key not in own and is_sharded(by_key.get(key))):
        own[key] = _room_for(saved["state"][key], by_key[key])
    state = {k: load(item, own.get(k), devices.get(k)) for k, item in saved["state"].items()}
    optimizer.load_state_dict(load({**saved, "state": None}) | {"state": state})


def _room_for(saved: Mapping[str, Any], parameter: Tensor) -> dict[str, Tensor]:
    """What has the shape of a sharded parameter is sharded as that is."""
    stored = {name: value.stored for name, value in saved.items() if isinstance(value, Packed)}
    alike = {name: each for name, each in stored.items() if each.shape == parameter.shape}
    return {name: torch.empty_like(parameter, dtype=each.dtype) for name, each in alike.items()}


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
