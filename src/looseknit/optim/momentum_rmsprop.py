"""RMSprop with momentum and bias correction, as DC-IGN (Kulkarni et al., 2015) was trained."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from looseknit.errors import UsageError


class MomentumRMSprop(torch.optim.Optimizer):
    """RMSprop with momentum and bias correction, as in DC-IGN (Kulkarni et al., 2015).

    With weights w, their gradient g, a = `momentum_decay` and b = `update_decay`, at step t:

        m = (1 - a) m + a g        v = (1 - b) v + b g^2
        w -= lr sqrt(1 - (1 - b)^t) / (1 - (1 - a)^t) m / sqrt(v + eps)

    Unlike Adam's, eps is inside the root. The defaults are close to sign descent, and DC-IGN used
    `MomentumRMSprop(model.parameters(), 5e-4, momentum_decay=0.1, update_decay=0.01)`.

    Args:
        params: the parameters, or groups of them, as for torch's optimizers.
        lr: the learning rate.
        momentum_decay: a new gradient's share of the running mean m.
        update_decay: its share of the running mean square v.
        eps: keeps the division finite.
        weight_decay: so much of w is added to g.
        maximize: raise the objective instead of lowering it.
        foreach: update a group's tensors together, which takes more memory. Default: on a GPU.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum_decay: float = 1.0,
        update_decay: float = 1.0,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
    ) -> None:
        decays = dict(momentum_decay=momentum_decay, update_decay=update_decay)
        rest = dict(eps=eps, weight_decay=weight_decay, maximize=maximize, foreach=foreach)
        super().__init__(params, {"lr": lr, **decays, **rest})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        values = self.defaults | param_group
        for name in ("lr", "eps", "weight_decay"):
            if not values[name] >= 0:
                raise UsageError(f"{name} is {values[name]}. Give 0 or more.")
        for name in ("momentum_decay", "update_decay"):
            if not 0 < values[name] <= 1:
                raise UsageError(f"{name} is {values[name]}. Give more than 0, and at most 1.")
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            weights = [w for w in group["params"] if w.grad is not None]
            if any(w.grad.is_sparse or w.is_complex() for w in weights):
                raise UsageError("MomentumRMSprop takes neither sparse nor complex gradients.")
            together = group["foreach"]
            if together is None:
                together = all(w.is_cuda for w in weights)
            for some in [weights] if together and weights else ([w] for w in weights):
                self._update(some, group)
        return loss

    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        a, b = group["momentum_decay"], group["update_decay"]
        sizes = []
        for w in weights:
            if not (state := self.state[w]):
                state.update(step=0, m=torch.zeros_like(w), v=torch.zeros_like(w))
            state["step"] = t = state["step"] + 1
            sizes.append(-float(group["lr"]) * (1 - (1 - b) ** t) ** 0.5 / (1 - (1 - a) ** t))
        m, v = ([self.state[w][name] for w in weights] for name in "mv")
        g: list[Tensor] | tuple[Tensor, ...] = [w.grad for w in weights]
        if group["maximize"]:
            g = torch._foreach_neg(g)
        if group["weight_decay"]:
            g = torch._foreach_add(g, weights, alpha=group["weight_decay"])
        torch._foreach_lerp_(m, g, a)
        torch._foreach_mul_(v, 1 - b)
        torch._foreach_addcmul_(v, g, g, b)
        roots = torch._foreach_add(v, group["eps"])
        torch._foreach_sqrt_(roots)
        torch._foreach_addcdiv_(weights, m, roots, sizes)
