"""One worker's copy of what is being trained."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from looseknit.errors import UsageError
from looseknit.replica.buffers import Buffers
from looseknit.replica.checks import all_finite, has_nan
from looseknit.replica.fragments import as_real
from looseknit.replica.growth import EXPLODED, Growth
from looseknit.replica.optimizers import Optimizers
from looseknit.replica.packing import Packed
from looseknit.replica.running_statistics import RunningStatistics
from looseknit.replica.weight_copies import WeightCopies
from looseknit.replica.weights import Weights


class Replica:
    """What is frozen when it is made stays out of `weights`, so it is never mixed."""

    def __init__(self, model: nn.Module, *optimizers: Optimizer) -> None:
        self.model, self.optimizers = model, Optimizers(optimizers)
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        """The model's, with tied ones once, and any more that an optimizer has: a loss's, say."""
        self._known = set(map(id, self.parameters.values()))
        others = {id(p): p for p in self.optimizers.parameters() if id(p) not in self._known}
        self.parameters |= {f"{n} of the optimizer": p for n, p in enumerate(others.values())}
        self._known |= set(others)
        self._frozen = {name: p for name, p in self.parameters.items() if not p.requires_grad}
        self.trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}
        if not self.trainable:
            raise UsageError("The model has nothing to train: no parameter requires a gradient.")
        self.weights, self.buffers = Weights(self.trainable.values()), Buffers(model, self._frozen)
        self.growth, self.statistics = Growth(self.weights), RunningStatistics(model)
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

    def load_parameters(self, saved: Mapping[str, Packed], share: float = 1.0) -> None:
        """Move that share of the way to them. Shares of 1, 1/2, 1/3, ... leave the mean of all."""
        for name, parameter in self.trainable.items():
            for ours, theirs in saved[name].stored.pieces(as_real(parameter.detach())):
                if share == 1:  # whatever was there, which may be NaN
                    ours.copy_(theirs)
                else:
                    ours.lerp_(theirs.to(ours.device), share)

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
                "Add it between two `distribute` blocks."
            )
        if thawed := next((name for name, p in self._frozen.items() if p.requires_grad), None):
            raise UsageError(
                f"Parameter {thawed} was frozen when the job began, so it is not mixed. "
                "Unfreeze it between two `distribute` blocks."
            )
