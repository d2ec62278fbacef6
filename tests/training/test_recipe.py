"""The ALBERT recipe's optimizer, schedule, clipping and loss scale, against their formulas."""

import pytest
import torch
from torch import nn

from looseknit.federated.options import OF_TRAINING
from looseknit.training.config_file import ConfigFile
from looseknit.training.settings import LoopSettings
from looseknit.training.stepper import Stepper, create_schedule


def recipe(**changes):
    return ConfigFile("albert", [LoopSettings], idle=OF_TRAINING).under(LoopSettings(**changes))


def zeros(device="cpu"):
    names = ("dense", "Bias", "LayerNORM")
    return nn.ParameterDict({name: torch.zeros(2, device=device) for name in names})


def step_with(stepper, model, gradients, rate):
    def loss(inputs, targets):
        return sum((model[n] * g.to(model[n])).sum() for n, g in gradients.items())

    stepper.step(loss, rate, [torch.zeros(1)] * 2)


def test_the_optimizer_has_no_bias_correction_and_filters_its_decay(device):
    torch.manual_seed(0)
    stepper = Stepper(model := zeros(device), recipe(weight_decay=0.5), torch.device(device))
    w, m, v = ({name: torch.zeros(2, dtype=torch.float64) for name in model} for _ in range(3))
    for _ in range(30):
        step_with(stepper, model, gradients := {n: torch.randn(2) / 9 for n in model}, rate=0.01)
        for n, g in gradients.items():
            m[n], v[n] = 0.9 * m[n] + 0.1 * g, 0.999 * v[n] + 0.001 * g**2
            w[n] -= 0.01 * (m[n] / (v[n].sqrt() + 1e-6) + 0.5 * (n == "dense") * w[n])
    for name in model:
        torch.testing.assert_close(model[name].detach().cpu(), w[name].float())


@pytest.mark.parametrize("power", [1, 2])
def test_the_rate_rises_for_a_tenth_and_falls_to_its_end(power):
    schedule = create_schedule(recipe(power=power, epochs=10), workers=1)
    rates = [schedule.rate(epoch) for epoch in (0, 0.5, 1, 5.5, 10)]
    halfway = 1e-14 + (1e-5 - 1e-14) / 2**power
    assert rates == pytest.approx([0, 5e-6, 1e-5, halfway, 1e-14], rel=1e-9, abs=0)


@pytest.mark.parametrize(
    ("how", "large", "small"),
    [
        ("value", [1, -1], [0.3, 0.4]),
        ("tensor-norm", [0.6, -0.8], [0.3, 0.4]),
        ("norm", [3 / 25.25**0.5, -4 / 25.25**0.5], [0.3 / 25.25**0.5, 0.4 / 25.25**0.5]),
    ],
)
def test_clipping_is_of_the_unscaled_gradient(how, large, small):
    settings = recipe(clip_by=how, optimizer="sgd", momentum=0)
    gradients = {"dense": torch.tensor([3.0, -4]), "Bias": torch.tensor([0.3, 0.4])}
    step_with(Stepper(model := zeros(), settings, torch.device("cpu")), model, gradients, rate=1)
    assert (-model["dense"]).tolist() == pytest.approx(large, rel=1e-5)
    assert (-model["Bias"]).tolist() == pytest.approx(small, rel=1e-5)


def test_the_loss_scale_halves_on_overflow_and_doubles_after_50_clean_steps():
    stepper, scales = Stepper(model := zeros(), recipe(), torch.device("cpu")), []
    for size in [1e35, *[1.0] * 50]:
        step_with(stepper, model, {"dense": torch.full([2], size)}, rate=0.1)
        scales.append(stepper.scaler.get_scale())
        assert model["dense"].any() == (size == 1)
    assert scales == [2**15] * 50 + [2**16]
