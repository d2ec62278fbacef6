import pytest
import torch
from torch import nn

from looseknit.tasks.image.settings import ImageSettings
from looseknit.training.config_file import ConfigFile
from looseknit.training.settings import LoopSettings
from looseknit.training.stepper import Stepper, create_schedule


def test_the_imagenet_recipe_gives_the_published_rates():
    settings = ConfigFile("imagenet", [LoopSettings, ImageSettings]).under(LoopSettings())
    schedule = create_schedule(settings, workers=256)  # a batch of 8,192
    rates = [schedule.rate(epoch) for epoch in (0, 2.5, 5, 29.9, 30, 60, 80)]
    assert rates == pytest.approx([0.1, 1.65, 3.2, 3.2, 0.32, 0.032, 0.0032])


def test_the_cosine_schedule_is_torchs():
    schedule = create_schedule(LoopSettings(lr=0.5, epochs=12, warmup_epochs=2), workers=1)
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.5)
    theirs = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    for epoch in range(2, 12):
        assert schedule.rate(epoch) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step(), theirs.step()


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("fp32", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.half)],
)
def test_a_step_is_clipped_in_any_precision(precision, dtype, device):
    model, seen = nn.Linear(4, 1, bias=False).to(device), []
    settings = LoopSettings(precision=precision, clip=0.001, momentum=0, weight_decay=0)
    before = model.weight.clone()

    def loss(inputs, targets):
        seen.append(model(inputs))
        return seen[0].float().sum() / 100

    Stepper(model, settings, torch.device(device)).step(
        loss, 2.0, [torch.ones(1, 4, device=device)] * 2
    )
    assert seen[0].dtype == dtype
    assert (model.weight - before).norm().item() == pytest.approx(0.002, rel=1e-2)
