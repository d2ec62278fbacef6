"""Adam with decoupled weight decay and no bias correction, as BERT and ALBERT were trained."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, ParamsT


class AdamWeightDecay(Optimizer):
    """m = b1 m + (1 - b1) g;  v = b2 v + (1 - b2) g^2;  w -= lr (m / (sqrt(v) + eps) + decay w)"""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 1e-4,
    ) -> None:
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay))

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            (first, second), lr = group["betas"], group["lr"]
            for w in (w for w in group["params"] if w.grad is not None):
                if not (state := self.state[w]):
                    state.update(exp_avg=torch.zeros_like(w), exp_avg_sq=torch.zeros_like(w))
                m = state["exp_avg"].lerp_(w.grad, 1 - first)
                v = state["exp_avg_sq"].mul_(second).addcmul_(w.grad, w.grad, value=1 - second)
                w.mul_(1 - lr * group["weight_decay"])
                w.addcdiv_(m, v.sqrt().add_(group["eps"]), value=-lr)
        return loss
