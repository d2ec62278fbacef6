"""A backbone that is unfrozen in mid-run."""

import pytest
import torch
from support.virtual import VirtualTeam, run_virtual, sleep
from support.workers import run_workers
from torch import nn

import looseknit
from looseknit.strategies import AllReduce, DiLoCo, Local

EPOCHS, THAW = 4, 1


def parts(adds_group):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Tanh(), nn.Linear(4, 1))
    trained = (model[2] if adds_group else model).parameters()
    x = torch.randn(48, 4)
    return model, torch.optim.SGD(trained, 0.05, momentum=0.5), x


def unfreeze(model, optimizer, adds_group):
    model[0].requires_grad_()
    if adds_group:
        optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.02})


def step(module, optimizer, x):
    optimizer.zero_grad()
    (module(x)[:, 0] - x[:, 0] * x[:, 1]).square().mean().backward()
    optimizer.step()


def train(rank, strategy, adds_group=False, folder=None, stop_at=None, seconds=0.0):
    model, optimizer, x = parts(adds_group)
    saving = {"run": folder, "checkpoint_seconds": 0.001} if folder else {}
    try:
        with looseknit.distribute(model, optimizer, strategy, **saving) as job:
            loader = job.loader(x, 4, shuffle=False)
            for epoch in job.epochs(EPOCHS):
                if epoch == THAW:
                    unfreeze(model, optimizer, adds_group)
                for batch in loader:
                    if job.step == stop_at:
                        raise InterruptedError
                    sleep(seconds)
                    step(job.model, optimizer, batch)
            apart = job.mean(model[0].weight) - model[0].weight
    except (InterruptedError, looseknit.WorkerLostError):
        return None
    return torch.cat([p.detach().flatten() for p in model.parameters()]), float(
        apart.detach().norm()
    )


def on_one_process(adds_group):
    model, optimizer, x = parts(adds_group)
    for epoch in range(EPOCHS):
        if epoch == THAW:
            unfreeze(model, optimizer, adds_group)
        for batch in x.split(8):
            step(model, optimizer, batch)
    return torch.cat([p.detach().flatten() for p in model.parameters()])


@pytest.mark.parametrize("adds_group", [False, True])
@pytest.mark.parametrize("strategy", ["sgp", Local(sync_every=1)])
def test_two_workers_that_mix_fully_equal_one_process(strategy, adds_group):
    for weights, _ in run_virtual(2, train, strategy, adds_group):
        torch.testing.assert_close(weights, on_one_process(adds_group))


def under_allreduce(rank):
    return train(rank, "allreduce", True), train(rank, AllReduce(compression="powersgd"))


def test_allreduce_equals_one_process():
    for (weights, apart), (_, compressed_apart) in run_workers(2, under_allreduce):
        torch.testing.assert_close(weights, on_one_process(adds_group=True))
        assert apart == compressed_apart == 0


@pytest.mark.parametrize("strategy", ["gossip", "adpsgd", "osgp", DiLoCo(sync_every=2)])
def test_what_is_unfrozen_is_mixed(strategy):
    never_mixed = run_virtual(2, train, Local(sync_every=1000), False, None, None, 0.05)[0][1]
    (first, apart), (second, _) = run_virtual(2, train, strategy, False, None, None, 0.05)
    assert first.equal(second)
    assert apart < never_mixed / 2


@pytest.mark.parametrize("adds_group", [False, True])
@pytest.mark.parametrize("stop_at", [10, 16], ids=["in that epoch", "later"])
def test_a_resume_trains_what_had_been_unfrozen(tmp_path, adds_group, stop_at):
    run_virtual(2, train, "sgp", adds_group, tmp_path, stop_at, 0.6)
    for weights, _ in run_virtual(2, train, "sgp", adds_group, tmp_path):
        torch.testing.assert_close(weights, on_one_process(adds_group))


def test_a_newcomer_trains_what_had_been_unfrozen():
    with VirtualTeam(2) as team:
        first, _ = team.start_all(train, "gossip", True, None, None, 1.0)
        team.pass_time(14)
        late = team.start(2, train, "gossip", True, None, None, 1.0)
        assert late.result()[0].equal(first.result()[0])
