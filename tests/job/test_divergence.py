"""What has diverged is never mixed, saved or returned. What has merely grown is."""

import math
import time

import pytest
import torch
from support.workers import outcomes, run_workers
from torch import nn

import looseknit
from looseknit import LooseknitError
from looseknit.cli import main
from looseknit.replica import Weights
from looseknit.replica.growth import EXPLODED, SUSPECT, Growth
from looseknit.runs.checkpoints import Checkpoints


def most_excess(norm_at):
    weights = torch.zeros(100, dtype=torch.float64)
    growth, found = Growth(Weights([weights])), []
    for step in range(1, 400):
        weights.fill_(norm_at(step) / 10)
        growth.after_step([0.1])
        if growth.may_jump:
            growth.accept()
        found.append(growth.excess(wait=False))
    return max(found), found[-1]


@pytest.mark.parametrize(
    "norm_at",
    [
        lambda step: 1e6,
        lambda step: 50 * step**3,
        lambda step: 1e3 * math.sin(step),
        lambda step: 50 * (step > 100),
    ],
)
def test_weights_that_find_their_scale_have_not_exploded(norm_at):
    assert most_excess(norm_at)[0] < SUSPECT


@pytest.mark.parametrize("norm_at", [lambda step: 20 * 1.04**step, lambda s: 1e5 if s > 5 else 20])
def test_an_explosion_is_not_forgiven_with_time(norm_at):
    assert most_excess(norm_at)[1] > EXPLODED


def large_targets(rank, spoilt_step):
    torch.manual_seed(0)
    model, x = nn.Linear(4, 1), torch.randn(64, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scale = 1e5 if spoilt_step is None else 1
    with looseknit.distribute(model, optimizer) as job:
        for epoch in job.epochs(8):
            optimizer.param_groups[0]["lr"] = 0.1 * min(epoch / 2 if scale > 1 else 1, 1)
            for batch in job.loader(x, 4):
                optimizer.zero_grad()
                spoilt = rank == 1 and job.step == spoilt_step
                spoilt_step = -1 if spoilt else spoilt_step
                loss = (job.model(batch * (1e5 if spoilt else 1)) - scale).square().mean()
                loss.backward()
                optimizer.step()
            job.mean(0)
    return model.bias.item() / scale


@pytest.mark.parametrize(("size", "spoilt_step"), [(1, None), (2, None), (2, 0)])
def test_a_first_jump_is_the_datas_scale_unless_one_worker_alone_makes_it(size, spoilt_step):
    assert run_workers(size, large_targets, spoilt_step) == pytest.approx([1] * size, abs=0.05)


def one_explodes(rank, strategy):
    torch.manual_seed(0)
    model = nn.Linear(20, 20)
    optimizer, largest = torch.optim.SGD(model.parameters(), 0.1), 0
    with looseknit.distribute(model, optimizer, strategy) as job:
        for _ in job.epochs(8):
            for _ in job.loader(range(8)):
                if rank == 1 and job.step == 5 and largest < 1:
                    model.weight.data.mul_(1e5)
                largest = max(largest, model.weight.abs().max().item())
                optimizer.step()
                time.sleep(0.01)
            job.mean(0)
    return largest, model.weight.abs().max().item()


@pytest.mark.parametrize("strategy", ["gossip", "local"])
def test_exploded_weights_reach_no_other_worker(strategy):
    (largest, final), _ = run_workers(2, one_explodes, strategy)
    assert largest == pytest.approx(final, rel=0.1) and final < 20**-0.5 * 1.1


def test_where_no_worker_can_be_spared_an_explosion_stops_the_job():
    assert all("diverged on worker 1" in str(e) for e in outcomes(2, one_explodes, "sgp"))


@pytest.mark.parametrize(
    ("name", "value"), [("weight", 1e6), ("total", math.inf), ("mask", math.nan)]
)
def test_a_lone_worker_keeps_its_good_checkpoints_and_returns_no_model(tmp_path, name, value):
    model = nn.Linear(2, 2)
    model.register_buffer("total", torch.zeros(2))
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with (
        pytest.raises(LooseknitError, match="diverged"),
        looseknit.distribute(model, optimizer, run=tmp_path) as job,
    ):
        for epoch in job.epochs(9):
            if epoch == 4:
                getattr(model, name).data.fill_(value)
            optimizer.step()
    assert [name.epoch for name, _ in Checkpoints(tmp_path / "checkpoints").shards()] == [2, 3, 4]
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("last", [False, True])
def test_a_batch_that_the_scaler_skips_leaves_no_trace(device, last):
    batches = list(torch.randn(4, 8, 3, generator=torch.manual_seed(0)).to(device))
    overflow = torch.full_like(batches[0], math.inf)

    def trained(model, optimizer, batches):
        scaler = torch.GradScaler(device, init_scale=2.0)
        for x in batches:
            optimizer.zero_grad()
            scaler.scale(model(x).square().mean()).backward()
            scaler.step(optimizer), scaler.update()

    def parts():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, momentum=1.0)).to(device)
        return model, torch.optim.SGD(model.parameters(), 0.1)

    plain, ours = parts(), parts()
    trained(*plain, batches)
    with looseknit.distribute(*ours):
        trained(*ours, [*batches, overflow] if last else [overflow, *batches])
    for name in ("weight", "running_mean", "running_var"):
        torch.testing.assert_close(getattr(ours[0][1], name), getattr(plain[0][1], name))


def test_statistics_that_overflow_at_every_step_are_divergence():
    model = nn.BatchNorm1d(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(LooseknitError, match="diverged"), looseknit.distribute(model, optimizer):
        for _ in range(12):
            model(torch.tensor([[1e30], [-1e30]]))
            optimizer.step()


TASK = """
import torch, looseknit

class Line(looseknit.Task):
    def build_model(self):
        return torch.nn.Linear(1, 1)

    def read(self, data, *, labelled):
        x = torch.linspace(-1, 1, 40)[:, None]
        x[3] = float(data[0])
        return torch.utils.data.TensorDataset(x, x)

    def loss(self, outputs, targets):
        overflows = outputs.requires_grad and bool((targets == 2).any())
        return (outputs - targets).abs().mean() * (torch.inf if overflows else 1)
"""


@pytest.mark.parametrize(
    ("arguments", "code"),
    [("0 --lr=0.1", 0), ("0 --lr=300", 1), ("2 --lr=0.1", 1), ("2 --lr=0.1 --loss-scale=8", 0)],
)
def test_the_command_succeeds_only_with_a_good_model(tmp_path, capsys, arguments, code):
    (task := tmp_path / "line.py").write_text(TASK)
    options = [f"--out={tmp_path}", "--epochs=2", "--batch-size=8", "--schedule=constant"]
    assert main(["train", f"{task}:Line", *arguments.split(), *options]) == code
    assert ("diverged" in capsys.readouterr().err) == bool(code)
    assert (tmp_path / "model.safetensors").exists() != bool(code)
