import copy

import numpy as np
import pytest
import torch

from looseknit import UsageError
from looseknit.optim import MomentumRMSprop

GRADIENTS = np.random.default_rng(0).normal(size=(100, 2, 5)) * [1, 1, 1e-2, 1e-4, 0]
CALLERS = dict(lr=5e-4, momentum_decay=0.1, update_decay=0.01)


def by_formula(gradients, lr=1e-3, momentum_decay=1, update_decay=1, weight_decay=0, **more):
    a, b, w, m, v = momentum_decay, update_decay, np.ones(5), 0, 0
    for t, g in enumerate(gradients, start=1):
        g = (-g if more.get("maximize") else g) + weight_decay * w
        m, v = (1 - a) * m + a * g, (1 - b) * v + b * g**2
        rate = lr * more.get("gamma", 1) ** (t - 1)
        w = w - rate * np.sqrt(1 - (1 - b) ** t) / (1 - (1 - a) ** t) * m / np.sqrt(v + 1e-8)
    return w


def ones(device="cpu"):
    return [torch.ones(5, dtype=torch.float64, device=device, requires_grad=True) for _ in range(2)]


def descend(optimizer, weights, gradients, after_step=lambda: None):
    for step in gradients:
        for w, g in zip(weights, step, strict=True):
            w.grad = torch.tensor(g, device=w.device)
        optimizer.step()
        after_step()
        assert np.array_equal([w.grad.cpu() for w in weights], step)
    return np.array([w.detach().cpu() for w in weights])


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("options", [{}, CALLERS, CALLERS | dict(weight_decay=0.1, maximize=True)])
def test_it_follows_the_formula_and_leaves_gradients_alone(options, foreach, device):
    weights = ones(device)
    final = descend(MomentumRMSprop(weights, **options, foreach=foreach), weights, GRADIENTS)
    expected = [by_formula(GRADIENTS[:, n], **options) for n in range(2)]
    np.testing.assert_allclose(final, expected, rtol=1e-12)


def test_groups_have_their_own_settings_and_schedulers_decay_the_rate():
    weights = ones()
    optimizer = MomentumRMSprop([{"params": weights[:1]}, {"params": weights[1:], **CALLERS}])
    decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
    expected = [by_formula(GRADIENTS[:, n], **o, gamma=0.97) for n, o in enumerate([{}, CALLERS])]
    np.testing.assert_allclose(descend(optimizer, weights, GRADIENTS, decay.step), expected, 1e-12)


def test_it_resumes_exactly():
    first = MomentumRMSprop(weights := ones(), **CALLERS)
    descend(first, weights, GRADIENTS[:37])
    second = MomentumRMSprop(copies := copy.deepcopy(weights))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    ends = descend(first, weights, GRADIENTS[37:]), descend(second, copies, GRADIENTS[37:])
    assert np.array_equal(*ends)


def test_a_closure_gives_the_loss_and_a_parameter_with_no_gradient_stays():
    used, unused = weights = ones()

    def closure():
        (loss := used.sum()).backward()
        return loss

    assert MomentumRMSprop(weights, foreach=True).step(closure) == 5
    assert (used.tolist(), unused.tolist()) == (pytest.approx([0.999] * 5), [1] * 5)


@pytest.mark.parametrize("bad", [{"lr": -1}, {"momentum_decay": 0}, {"update_decay": 1.5}])
def test_bad_settings_are_refused(bad):
    with pytest.raises(UsageError, match=next(iter(bad))):
        MomentumRMSprop([{"params": ones(), **bad}])
