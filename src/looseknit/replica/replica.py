"""One worker's copy of what is being trained, or its shard of its replica's."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from looseknit.errors import UsageError
from looseknit.replica.buffers import Buffers
from looseknit.replica.checks import all_finite, has_nan
from looseknit.replica.fragments import as_real, local
from looseknit.replica.growth import EXPLODED, Growth
from looseknit.replica.optimizers import Optimizers, add_group_early
from looseknit.replica.ownership import ReplicaSeat, owners_of, pass_on
from looseknit.replica.packing import Packed
from looseknit.replica.running_statistics import RunningStatistics
from looseknit.replica.shards import is_sharded, reshard, stored_for
from looseknit.replica.weight_copies import WeightCopies
from looseknit.replica.weights import Weights

_ALONE = ReplicaSeat()


def plain_name(key: str) -> str:
    """As it was before `torch.compile`."""
    return key.replace("_orig_mod.", "")


class Replica:
    """What is frozen stays out of `weights`, and so is never mixed, until it is thawed."""

    def __init__(
        self, model: nn.Module, *optimizers: Optimizer, seat: ReplicaSeat = _ALONE
    ) -> None:
        self.model, self.optimizers, self.seat = model, Optimizers(optimizers), seat
        self.module = model
        """As the user gave it, which may be in DDP."""
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        """The model's, with tied ones once, and any more that an optimizer has: a loss's, say."""
        self._known = set(map(id, self.parameters.values()))
        others = {id(p): p for p in self.optimizers.parameters() if id(p) not in self._known}
        self.parameters |= {f"{n} of the optimizer": p for n, p in enumerate(others.values())}
        self._known |= set(others)
        self._frozen = {name: p for name, p in self.parameters.items() if not p.requires_grad}
        self._began_frozen = list(self._frozen)
        self.trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}
        if not self.trainable:
            raise UsageError("The model has nothing to train: no parameter requires a gradient.")
        self.is_sharded = any(map(is_sharded, self.parameters.values()))
        self._owners = owners_of(self.trainable, seat.size) | owners_of(self._frozen, seat.size)
        self._make_weights()
        self.buffers, self.statistics = Buffers(model, self._frozen), RunningStatistics(model)
        self.copies = WeightCopies(self.optimizers)
        self._bounded = {n: b.shape for n, b in self.buffers.current().items() if all_finite([b])}
        self.pending: dict[Tensor, Tensor] = {}
        """How far momentum has yet to carry each parameter, where a strategy keeps that."""
        self.holds_moments = False
        """From a call of an optimizer's `state_dict` until the next step."""

    def pending_moves(self) -> Mapping[Tensor, Tensor] | None:
        return None if self.holds_moments else self.pending

    def after_step(self) -> None:
        self.holds_moments = False
        self.statistics.after_step()
        self.copies.after_step()
        rates = (group.get("lr") for group in self.optimizers.groups())
        self.growth.after_step([rate if isinstance(rate, int | float) else 0.0 for rate in rates])

    def unfrozen(self) -> list[str]:
        """Those that the loop trains by now, and that have yet to be thawed."""
        return [name for name, parameter in self._frozen.items() if parameter.requires_grad]

    def thawed(self) -> list[str]:
        return [name for name in self._began_frozen if name in self.trainable]

    def thaw(self, names: Iterable[str]) -> Weights:
        """Make `weights` anew, with those of them that were frozen. Returns its new part."""
        thawed = {name: self._frozen.pop(name) for name in sorted(self._frozen.keys() & names)}
        if thawed:
            self.trainable = {n: p for n, p in self.parameters.items() if n not in self._frozen}
            self._make_weights()
        return self._part_of(thawed, self.seat.number)

    def share_weights(self, from_start: bool = False) -> None:
        """Each worker of the replica calls it, when `weights` have moved other than by a step."""
        if self.is_sharded:
            reshard(self.model)
        elif self.seat.size > 1:
            with self.copies.following(from_start):
                for owner, weights in enumerate(self._parts):
                    pass_on(weights, owner, self.seat)

    def start_from_first_sibling(self) -> None:
        if self.seat.size > 1 and not self.is_sharded:
            with self.copies.following(from_start=True):
                pass_on(Weights(self.trainable.values()), 0, self.seat)

    def load_parameters(self, saved: Mapping[str, Packed], share: float = 1.0) -> None:
        """Move that share of the way to them. Shares of 1, 1/2, 1/3, ... leave the mean of all."""
        self.thaw(saved)
        for name, packed in saved.items():
            parameter = self.trainable[name]
            stored = stored_for(parameter, packed.stored)
            for ours, theirs in stored.pieces(as_real(local(parameter).detach())):
                if share == 1:  # whatever was there, which may be NaN
                    ours.copy_(theirs)
                else:
                    ours.lerp_(theirs.to(ours.device), share)

    def what_is_trained(self) -> dict[str, Any]:
        """By name. A loop that unfreezes in epoch 3 does not when it resumes in epoch 5."""
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        groups = [
            [[names.get(id(p)) for p in group["params"]] for group in optimizer.param_groups]
            for optimizer in self.optimizers.stateful
        ]
        unfrozen = [name for name in self._began_frozen if self.parameters[name].requires_grad]
        return {"groups": groups, "unfrozen": unfrozen}

    def train_again(
        self, groups: Sequence[Sequence[Sequence[str]]], unfrozen: Sequence[str]
    ) -> None:
        """As `what_is_trained` said."""
        for name in unfrozen:
            self.parameters[name].requires_grad_()
        for optimizer, saved in zip(self.optimizers.stateful, groups, strict=False):
            for names in saved[len(optimizer.param_groups) :]:
                if not self.parameters.keys() >= set(names):
                    raise UsageError(
                        "The run's optimizer has parameters that were made after it began, so it "
                        "cannot be resumed. Make them before the job, frozen."
                    )
                add_group_early(optimizer, [self.parameters[name] for name in names])

    def names_in_state_dict(self) -> dict[str, str | None]:
        """For each of its keys, the name of that trained parameter or buffer, if it is one."""
        names = {id(t): name for name, t in (self.buffers.current() | self.trainable).items()}
        state = self.model.state_dict(keep_vars=True).items()
        return {plain_name(key): names.get(id(t)) for key, t in state if isinstance(t, Tensor)}

    def has_sound_buffers(self) -> bool:
        """Infinities are allowed where the model began with any: in masks and running minima."""
        buffers = self.buffers.current()
        bounded = (b for name, b in buffers.items() if self._bounded.get(name) == b.shape)
        is_spoilt = self.statistics.are_stale() or has_nan(buffers.values())
        return not is_spoilt and all_finite(bounded)

    def has_diverged(self) -> bool:
        return self.growth.excess() > EXPLODED or not self.has_sound_buffers()

    def is_sound(self) -> bool:
        """Whether it is fit to train on from, or to hand on."""
        return not self.has_diverged() and not has_nan(self.optimizers.state_tensors())

    def require_same_parameters(self) -> None:
        if not self._known.issuperset(map(id, self.optimizers.parameters())):
            raise UsageError(
                "The optimizer has a parameter that is newer than the job, so it is not mixed. "
                "Make it frozen before the job, or add it between two `distribute` blocks."
            )

    def _make_weights(self) -> None:
        self._parts = [self._part_of(self.trainable, owner) for owner in range(self.seat.size)]
        self.weights = self._parts[self.seat.number]
        self.growth = Growth(self.weights)

    def _part_of(self, parameters: Mapping[str, Tensor], owner: int) -> Weights:
        """A tiny model may leave a worker nothing, and it then mixes one number for form's sake."""
        part = [p for n, p in parameters.items() if self.is_sharded or self._owners[n] == owner]
        if not any(local(parameter).numel() for parameter in part):
            part = [torch.zeros(1, device=next(iter(self.trainable.values())).device)]
        return Weights(part, label=str(len(self.trainable)))
