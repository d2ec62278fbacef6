"""Train apart, and average every so many steps."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from looseknit.cluster.collectives import all_mean
from looseknit.cluster.group import Group
from looseknit.errors import UsageError
from looseknit.replica import Replica, Weights
from looseknit.strategies.base import Mixer, Strategy, require_at_least
from looseknit.strategies.policies import PERIODIC


@dataclass(frozen=True, kw_only=True)
class Local(Strategy):
    """Local SGD (Stich, 2019): every `sync_every` steps, all take the mean of their weights.

    Args:
        sync_every: the steps between two averages.
    """

    name = "local"
    _policy = PERIODIC
    sync_every: int = 8

    def __post_init__(self) -> None:
        require_at_least(1, sync_every=self.sync_every)

    def _start(self, replica: Replica, group: Group) -> Mixer:
        return LocalMixer(replica.weights, group, self.sync_every)


@dataclass(frozen=True, kw_only=True)
class DiLoCo(Local):
    """DiLoCo (Douillard et al., 2023): workers train apart, and now and then take an outer step.

    In it, the mean change of their weights is the gradient for SGD with Nesterov momentum.

    Args:
        sync_every: the steps between two outer steps.
        outer_lr: the outer step's learning rate.
        outer_momentum: its momentum.
    """

    name = "diloco"
    sync_every: int = 50
    outer_lr: float = 0.7
    outer_momentum: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (0 < self.outer_lr < float("inf") and 0 <= self.outer_momentum < 1):
            raise UsageError("outer_lr must be above 0, and outer_momentum from 0 to below 1.")

    def _start(self, replica: Replica, group: Group) -> Mixer:
        return DiLoCoMixer(replica.weights, group, self)


class LocalMixer(Mixer):
    def __init__(self, weights: Weights, group: Group, sync_every: int) -> None:
        super().__init__(weights)
        self._group, self._sync_every = group, sync_every
        self._steps_apart = self._averages = 0

    def step(self) -> str | None:
        self._steps_apart += 1
        return "average" if self._steps_apart >= self._sync_every else None

    def answer(self, request: str) -> None:
        all_mean(self._group, self.weights.fragments, self.weights.read, self._outer_step)
        self._steps_apart, self._averages = 0, self._averages + 1

    def state_dict(self) -> dict[str, Any]:
        return {"rounds": self._averages, "steps_apart": self._steps_apart}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._averages, self._steps_apart = state["rounds"], state["steps_apart"]

    def _outer_step(self, span: slice, mean: Tensor) -> None:
        self.weights.write(span, mean)


class DiLoCoMixer(LocalMixer):
    def __init__(self, weights: Weights, group: Group, settings: DiLoCo) -> None:
        super().__init__(weights, group, settings.sync_every)
        self._settings = settings
        self.restart(weights)

    def restart(self, weights: Weights) -> None:
        self.weights, self._anchor = weights, weights.flat()
        self._velocity = torch.zeros_like(self._anchor)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"anchor": self._anchor, "velocity": self._velocity}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._anchor.copy_(state["anchor"])
        self._velocity.copy_(state["velocity"])

    def _outer_step(self, span: slice, mean: Tensor) -> None:
        anchor, velocity = self._anchor[span], self._velocity[span]
        momentum = self._settings.outer_momentum
        gradient = torch.sub(anchor, mean, out=mean)
        velocity.mul_(momentum).add_(gradient)
        gradient.add_(velocity, alpha=momentum)
        self.weights.write(span, anchor.sub_(gradient, alpha=self._settings.outer_lr))
