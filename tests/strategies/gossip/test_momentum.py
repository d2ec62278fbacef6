import copy

import pytest
import torch
from support.adjusted import adjusted
from support.memory import SimulatedClock, Wires

from looseknit.strategies.gossip.adaptive_rate import Gain
from looseknit.strategies.gossip.mixer import GossipMixer

GRADIENTS = 1 + torch.randn(40, 50, 60, dtype=torch.float64, generator=torch.manual_seed(0))


@pytest.fixture(autouse=True)
def no_gain(monkeypatch):
    monkeypatch.setattr(Gain, "for_workers", lambda self, workers: 1.0)


def start(kind=torch.optim.AdamW, device="cpu", **options):
    weights = torch.zeros_like(GRADIENTS[0], device=device, requires_grad=True)
    return weights, kind([weights], 0.01, **{"weight_decay": 0} | options)


def train(weights, optimizer, gradients, closure=False):
    for gradient in gradients.to(weights.device):

        def backward(gradient=gradient):
            weights.grad = gradient.clone()

        optimizer.step(backward) if closure else (backward(), optimizer.step())
        assert weights.grad.equal(gradient)
    return weights.detach().cpu()


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_the_weights_follow_adam_without_momentum(options, closure, device):
    weights, optimizer = start(device=device, **options)
    with adjusted(optimizer, 4):
        found = train(weights, optimizer, GRADIENTS, closure)

    # The first step is plain Adam's, whose momentum would go on for 9 tenths of it.
    square, expected = 0.001 * GRADIENTS[0] ** 2, -0.01 * GRADIENTS[0].sign()
    ahead = 1.9 * expected
    for step, gradient in enumerate(GRADIENTS[1:], 2):
        square = 0.999 * square + 0.001 * gradient**2
        move = -0.01 * gradient / (square / (1 - 0.999**step)).sqrt()
        ahead = ahead + move
        expected = (expected + 0.12 * move).lerp(ahead, 0.075)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


def test_a_saved_state_resumes_here_and_under_plain_adam():
    weights, optimizer = start()
    with adjusted(optimizer, 4):
        halfway = train(weights, optimizer, GRADIENTS[:30]).clone()
        saved = copy.deepcopy(optimizer.state_dict())
        unbroken = train(weights, optimizer, GRADIENTS[30:])

    def resumed(workers):
        weights, optimizer = start()
        weights.data.copy_(halfway)
        with adjusted(optimizer, workers):
            optimizer.load_state_dict(copy.deepcopy(saved))
            return train(weights, optimizer, GRADIENTS[30:])

    weights, optimizer = start()
    with adjusted(optimizer, 4):
        torch.testing.assert_close(train(weights, optimizer, GRADIENTS), unbroken)
    torch.testing.assert_close(resumed(4), unbroken)
    assert (resumed(1) - unbroken).norm() < 0.2 * (unbroken - halfway).norm()
    moments = optimizer.state[weights]["exp_avg"]
    assert moments.mean().item() == pytest.approx(GRADIENTS.mean().item(), rel=0.3)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.Adam, {"betas": (0.5, 0.999)}),
        (torch.optim.Adam, {"weight_decay": 0.1}),
        (torch.optim.AdamW, {"maximize": True}),
        (torch.optim.NAdam, {}),
    ],
)
def test_any_other_step_keeps_its_own_momentum(kind, options):
    weights, optimizer = start(kind, **options)
    with adjusted(optimizer, 4):
        found = train(weights, optimizer, GRADIENTS)
    assert found.equal(train(*start(kind, **options), GRADIENTS))


def test_mixing_keeps_every_step_and_brings_the_weights_together():
    def end_of(gradients, mixing):
        wires, (one, first), (other, second) = Wires(2), start(), start()
        with adjusted(first, 2) as a, adjusted(second, 2) as b:
            mixers = [
                GossipMixer(r.weights, network, r.pending_moves, SimulatedClock())
                for r, network in zip((a, b), wires.networks, strict=True)
            ]
            for pair in gradients:
                for replica, mixer, gradient in zip((a, b), mixers, pair, strict=True):
                    train(
                        replica.weights.parameters[0], replica.optimizers.given[0], gradient[None]
                    )
                    if mixing:
                        mixer.step()
            wires.settle(mixers)
        return one.detach(), other.detach()

    gradients = torch.cat([GRADIENTS.unflatten(0, (20, 2)), torch.zeros(150, 2, 50, 60)])
    one, other = end_of(gradients, mixing=True)
    torch.testing.assert_close(one + other, sum(end_of(gradients, False)), atol=1e-5, rtol=0)
    torch.testing.assert_close(one, other, atol=1e-4, rtol=0)


@pytest.mark.parametrize("low", [0.0, 1e-5])
def test_saving_at_a_low_rate_changes_nothing_when_the_rate_rises_again(low):
    def restarted(save):
        weights, optimizer = start()
        with adjusted(optimizer, 4):
            train(weights, optimizer, GRADIENTS[:20] - 1)
            optimizer.param_groups[0]["lr"] = low
            train(weights, optimizer, GRADIENTS[20:25] - 1)
            if save:
                state = optimizer.state_dict()["state"][0]
                assert state["exp_avg"].square().mean() < 0.1  # as plain Adam's, for noise
            optimizer.param_groups[0]["lr"] = 0.01
            return train(weights, optimizer, GRADIENTS[25:] - 1)

    torch.testing.assert_close(restarted(save=True), restarted(save=False))


def test_the_smallest_steps_and_decays_are_not_rounded_away():
    def moved(lr, decay, gradients):
        weights = torch.linspace(1, 1.9, 1000).requires_grad_()
        optimizer = torch.optim.AdamW([weights], lr, weight_decay=decay)
        with adjusted(optimizer, 4):
            return 1.45 - train(weights, optimizer, gradients).double().mean().item()

    noise = torch.randn(300, 1000, generator=torch.manual_seed(0))
    decayed = moved(2e-5, 0.01, noise) - moved(2e-5, 0, noise)
    assert decayed == pytest.approx(300 * 2e-5 * 0.01 * 1.45, rel=0.25)
    assert moved(3e-7, 0, torch.ones(300, 1000)) == pytest.approx(300 * 3e-7, rel=0.25)


def test_a_hook_of_the_users_sees_their_settings_and_may_change_the_weights():
    def clip(*_):
        assert optimizer.param_groups[0]["lr"] == 0.01
        weights.data.clamp_(min=-0.05)

    weights, optimizer = start()
    optimizer.register_step_post_hook(clip)
    with adjusted(optimizer, 4):
        assert train(weights, optimizer, GRADIENTS.abs()).eq(-0.05).all()
