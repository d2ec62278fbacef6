"""One worker's copy of what is being trained."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from looseknit.errors import UsageError
from looseknit.replica.checks import all_finite, has_nan
from looseknit.replica.fragments import as_real
from looseknit.replica.growth import EXPLODED, Growth
from looseknit.replica.packing import Packed, load
from looseknit.replica.running_statistics import RunningStatistics
from looseknit.replica.weights import Weights


class Replica:
    """What is frozen when it is made stays out of `weights`, so it is never sent or saved."""

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self.model, self.optimizer = model, optimizer
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        """The model's, with tied ones once, and any more that the optimizer has: a loss's, say."""
        self._known = set(map(id, self.parameters.values()))
        others = [p for p in self.optimized() if id(p) not in self._known]
        self.parameters |= {f"{index} of the optimizer": p for index, p in enumerate(others)}
        self._known |= set(map(id, others))
        self._frozen = {name: p for name, p in self.parameters.items() if not p.requires_grad}
        self.trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}
        if not self.trainable:
            raise UsageError("The model has nothing to train: no parameter requires a gradient.")
        self.weights = Weights(self.trainable.values())
        self.growth, self.statistics = Growth(self.weights), RunningStatistics(model)
        self._bounded = {name: b.shape for name, b in self.buffers().items() if all_finite([b])}
        self.pending_moves: Mapping[Tensor, Tensor] | None = {}
        """How far momentum has yet to carry each parameter, where a strategy keeps that for the
        optimizer. None from a call of the optimizer's `state_dict` until its next step."""

    def optimized(self) -> Iterator[Tensor]:
        """The optimizer's parameters, in the order in which its `state_dict` numbers them."""
        return itertools.chain.from_iterable(g["params"] for g in self.optimizer.param_groups)

    def buffers(self) -> dict[str, Tensor]:
        """Buffers outside the state dict are caches, which each worker rebuilds for itself."""
        state = self.model.state_dict(keep_vars=True)
        saved = set(map(id, state.values()))  # some wrappers rename their keys
        return {n: b for n, b in self.model.named_buffers() if n in state or id(b) in saved}

    def swap_buffers(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """Put these values in the model, and return the ones that they replace."""
        replaced = {}
        for name, value in values.items():
            buffer = self.model.get_buffer(name).detach()
            replaced[name] = buffer.clone()
            buffer.copy_(value)
        return replaced

    def load_parameters(self, saved: Mapping[str, Packed], share: float = 1.0) -> None:
        """Move that share of the way to them. Shares of 1, 1/2, 1/3, ... leave the mean of all."""
        for name, parameter in self.trainable.items():
            for ours, theirs in saved[name].stored.pieces(as_real(parameter.detach())):
                if share == 1:  # whatever was there, which may be NaN
                    ours.copy_(theirs)
                else:
                    ours.lerp_(theirs.to(ours.device), share)

    def load_buffers(self, saved: Mapping[str, Any]) -> None:
        for name, buffer in self.buffers().items():
            buffer.detach().copy_(load(saved[name], into=buffer))

    def load_optimizer(self, saved: Mapping[str, Any]) -> None:
        """Each tensor is read to where it will stay, so `load_state_dict` has nothing to copy."""
        keys = (key for group in saved["param_groups"] for key in group["params"])
        devices = {key: p.device for key, p in zip(keys, self.optimized(), strict=False)}
        own = self.optimizer.state_dict()["state"]
        state = {k: load(item, own.get(k), devices.get(k)) for k, item in saved["state"].items()}
        self.optimizer.load_state_dict(load({**saved, "state": None}) | {"state": state})

    def has_sound_buffers(self) -> bool:
        """Infinities are allowed where the model began with any: in masks and running minima."""
        buffers = self.buffers()
        bounded = (b for name, b in buffers.items() if self._bounded.get(name) == b.shape)
        return not (self.statistics.are_stale() or has_nan(buffers.values())) and all_finite(
            bounded
        )

    def has_diverged(self) -> bool:
        return self.growth.excess() > EXPLODED or not self.has_sound_buffers()

    def is_sound(self) -> bool:
        """Whether it is fit to train on from, or to hand on."""
        states = (s.values() if isinstance(s, dict) else [s] for s in self.optimizer.state.values())
        moments = [value for state in states for value in state if isinstance(value, Tensor)]
        return not self.has_diverged() and not has_nan(moments)

    def require_same_parameters(self) -> None:
        if not self._known.issuperset(map(id, self.optimized())):
            raise UsageError(
                "The optimizer has a parameter that is newer than the job, so it is not mixed. "
                "Add it between two `distribute` blocks."
            )
        if thawed := next((name for name, p in self._frozen.items() if p.requires_grad), None):
            raise UsageError(
                f"Parameter {thawed} was frozen when the job began, so it is not mixed. "
                "Unfreeze it between two `distribute` blocks."
            )
