"""What a model holds that its optimizers do not train, and that may change all the same."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from looseknit.errors import UsageError
from looseknit.replica.checks import checksum
from looseknit.replica.fragments import local
from looseknit.replica.packing import load
from looseknit.replica.shards import is_sharded

Tensors = dict[str, Tensor]

_SAMPLED = 256


class Buffers:
    """A frozen parameter counts as one once the loop has changed it, as it does a teacher's."""

    def __init__(self, model: nn.Module, frozen: Mapping[str, Tensor]) -> None:
        self._model, self._frozen = model, frozen
        self._marks = {name: _mark(parameter) for name, parameter in frozen.items()}
        self._changed: set[str] = set()

    @functools.cached_property
    def frozen_checksums(self) -> dict[str, int]:
        return {name: checksum([parameter]) for name, parameter in self._frozen.items()}

    def current(self) -> Tensors:
        """Those outside the state dict are caches, which each worker rebuilds for itself."""
        state = self._model.state_dict(keep_vars=True)
        saved = set(map(id, state.values()))  # some wrappers rename their keys
        buffers = {n: b for n, b in self._model.named_buffers() if n in state or id(b) in saved}
        return buffers | {name: p for name, p in self._frozen.items() if self._has_changed(name)}

    def swap(self, values: Mapping[str, Tensor | None]) -> dict[str, Tensor | None]:
        """Put these values in the model, and return the ones that they replace."""
        replaced, tensors = dict[str, Tensor | None](), self._by_name() if values else {}
        for name, value in values.items():
            own = tensors.get(name)
            if own is not None and value is not None and _fits(value, own):
                replaced[name] = own.detach().clone()
                own.detach().copy_(value)
            else:
                replaced[name] = own
                self._replace(name, value, like=own)
        return replaced

    @contextmanager
    def lending(self, values: Tensors) -> Iterator[None]:
        """Then it has its own back, but for a frozen parameter that the block has updated."""
        own = self.swap(values)
        try:
            yield
        finally:
            for name in own.keys() & self._frozen.keys():
                if not self._frozen[name].equal(values[name].to(self._frozen[name].device)):
                    del own[name]
            self.swap(own)

    def load(self, saved: Mapping[str, Any]) -> None:
        tensors = self._by_name()
        for name, stored in saved.items():
            if (value := load(stored, into=tensors.get(name))) is not tensors.get(name):
                self.swap({name: value})
        self._changed |= saved.keys() & self._frozen.keys()

    def extra_states(self) -> dict[str, Any]:
        """Of modules that can take theirs back."""
        modules = self._model.named_modules()
        return {name: module.get_extra_state() for name, module in modules if _keeps_extra(module)}

    def load_extra_states(self, saved: Mapping[str, Any]) -> None:
        for name, state in saved.items():
            self._model.get_submodule(name).set_extra_state(load(state))

    def _by_name(self) -> Tensors:
        return {**dict(self._model.named_buffers(remove_duplicate=False)), **self._frozen}

    def _replace(self, name: str, value: Tensor | None, like: Tensor | None) -> None:
        if value is not None and like is not None and like.layout != torch.strided:
            value = value if value.layout == like.layout else value.to_sparse(layout=like.layout)
        beside = like if like is not None else next(self._model.parameters(), value)
        owner, _, key = name.rpartition(".")
        moved = value if value is None or beside is None else value.to(beside.device)
        self._model.get_submodule(owner).register_buffer(key, moved)

    def _has_changed(self, name: str) -> bool:
        """A large base model is read whole only if there is a sign that it has."""
        parameter = self._frozen[name]
        if name not in self._changed and self._marks[name] != (mark := _mark(parameter)):
            self._marks[name] = mark
            if checksum([parameter]) != self.frozen_checksums[name]:
                if is_sharded(parameter):
                    raise UsageError(
                        f"Parameter {name} is frozen and sharded, and the loop has changed it. "
                        "Keep such a copy in a module of its own, and give that to `state`."
                    )
                self._changed.add(name)
        return name in self._changed


def _keeps_extra(module: nn.Module) -> bool:
    methods = ("get_extra_state", "set_extra_state")
    return all(getattr(type(module), name) is not getattr(nn.Module, name) for name in methods)


def _fits(value: Tensor, own: Tensor) -> bool:
    return value.shape == own.shape and value.layout == own.layout == torch.strided


def _mark(parameter: Tensor) -> tuple[int, int]:
    """A change through `data` leaves the version as it was."""
    flat = local(parameter).detach().reshape(-1)
    version = 0 if parameter.is_inference() else parameter._version
    return version, checksum([flat[:: len(flat) // _SAMPLED | 1]])
