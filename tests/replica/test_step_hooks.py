"""Which of an optimizer's steps count."""

import pytest
import torch

from looseknit.replica.optimizers import Optimizers
from looseknit.replica.step_hooks import step_hooks


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_calls_no_hook(device, fused):
    weight, calls = torch.nn.Parameter(torch.ones(2, device=device)), []
    optimizer, scaler = torch.optim.AdamW([weight], fused=fused), torch.GradScaler(device)
    hooks = (lambda name=name: calls.append((name, step)) for name in ("before", "after"))
    with step_hooks(Optimizers([optimizer]), *hooks):
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(weight.sum() * (torch.inf if step == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert calls == [("before", 0), ("after", 0), ("before", 2), ("after", 2)]
