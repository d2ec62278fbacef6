import pytest
import torch
from support.adjusted import adjusted
from support.workers import run_workers
from torch import nn

import looseknit
from looseknit.strategies import Gossip

LENGTH, STEPS = 20_000, 200


def drift(optimizer, weights, noise):
    """How far the weights move under a gradient of 1 with noise."""
    for _ in range(STEPS):
        weights.grad = 1 + noise * torch.randn_like(weights)
        optimizer.step()
    return weights.mean().item()


def alone(kind, noise, workers=1, device="cpu"):
    torch.manual_seed(0)
    weights = torch.zeros(LENGTH, device=device, requires_grad=True)
    optimizer = kind([weights], 0.01)
    with adjusted(optimizer, workers):
        return drift(optimizer, weights, noise)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD])
@pytest.mark.parametrize("noise", [0, 1, 5])
@pytest.mark.parametrize("workers", [4, 16])
def test_the_weights_drift_as_under_the_mean_gradient(kind, noise, workers, device):
    expected = alone(kind, noise / workers**0.5)
    assert alone(kind, noise, workers, device) == pytest.approx(expected, rel=0.1)


def test_the_user_sees_their_own_settings_and_gets_their_own_decay():
    weights, idle = torch.zeros(LENGTH, requires_grad=True), torch.ones(1, requires_grad=True)
    optimizer = torch.optim.AdamW([weights, idle], 0.01, weight_decay=0.5)
    idle.grad = torch.zeros(1)
    with adjusted(optimizer, 4):
        drift(optimizer, weights, noise=5)
        assert optimizer.param_groups[0]["lr"] == 0.01
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
    assert [optimizer.param_groups[0][key] for key in ("lr", "weight_decay")] == [0.01, 0.5]
    assert idle.item() == pytest.approx((1 - 0.01 * 0.5) ** STEPS, rel=0.01)


def together(rank, strategy):
    torch.manual_seed(rank)
    model = nn.ParameterList([torch.zeros(LENGTH)])
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with looseknit.distribute(model, optimizer, strategy):
        drift(optimizer, model[0], noise=5)
    return model[0].mean().item()


@pytest.mark.parametrize(("strategy", "noise"), [(Gossip(), 2.5), (Gossip(match_adam=False), 5)])
def test_gossip_matches_adam_unless_told_not_to(strategy, noise):
    expected = alone(torch.optim.Adam, noise)
    assert run_workers(4, together, strategy) == pytest.approx([expected] * 4, rel=0.1)
