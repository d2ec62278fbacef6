"""Adam with decoupled weight decay and no bias correction, as BERT and ALBERT were trained."""

import torch
from torch.optim.optimizer import ParamsT

_LONG_AGO = 2.0**24


class AdamWeightDecay(torch.optim.AdamW):
    """m = b1 m + (1 - b1) g;  v = b2 v + (1 - b2) g^2;  w -= lr (m / (sqrt(v) + eps) + decay w)

    That is AdamW from a step so late that its corrections are 1, so it has AdamW's fused kernel.
    """

    def __init__(self, params: ParamsT, lr: float = 1e-3, weight_decay: float = 1e-4) -> None:
        super().__init__(params, lr, eps=1e-6, weight_decay=weight_decay, fused=True)
        for w in (w for group in self.param_groups for w in group["params"] if w.requires_grad):
            moments = {name: torch.zeros_like(w) for name in ("exp_avg", "exp_avg_sq")}
            self.state[w] = {"step": torch.tensor(_LONG_AGO, device=w.device), **moments}
