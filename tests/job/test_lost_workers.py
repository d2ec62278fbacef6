"""Real signals. `test_simulation.py` has every strategy under many more faults."""

import os
import signal
import threading
import time

import pytest
import torch
from support.workers import outcomes
from torch import nn

import looseknit
from looseknit.cluster import collectives

SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}


def train_and_lose(rank, strategy, fault, victim):
    model = nn.Linear(300, 300)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with looseknit.distribute(model, optimizer, strategy, timeout=2) as job:
        for step in range(30):
            if (rank, step) == (victim, 10):
                if fault == "raise":
                    raise KeyError("its own bug")
                os.kill(os.getpid(), SIGNALS[fault])
            optimizer.zero_grad()
            job.model(torch.randn(4, 300)).square().mean().backward()
            optimizer.step()
            time.sleep(0.005)
        with job.averaged():
            present = job.sum({str(rank): 1})
    return model.weight.detach(), sorted(present)


def lose(strategy, fault, victim=2):
    absent = () if fault == "raise" else (victim,)
    results = outcomes(4, train_and_lose, strategy, fault, victim, absent=absent, seconds=60)
    assert fault != "raise" or isinstance(results[victim], KeyError)
    return results[:victim] + results[victim + 1 :]


@pytest.mark.parametrize("victim", [0, 2], ids=["the coordinator's", "another"])
@pytest.mark.parametrize("fault", ["raise", "kill", "freeze"])
def test_survivors_agree_on_one_model(fault, victim):
    survivors = lose("gossip", fault, victim)
    for weights, present in survivors:
        assert torch.equal(weights, survivors[0][0])
        assert present == [str(rank) for rank in range(4) if rank != victim]


@pytest.mark.parametrize(
    ("strategy", "fault"),
    [("sgp", "raise"), ("allreduce", "raise"), ("allreduce", "kill"), ("allreduce", "freeze")],
)
def test_lock_step_strategies_stop(strategy, fault):
    for error in lose(strategy, fault):
        assert isinstance(error, looseknit.WorkerLostError)
        assert str(error).startswith("Worker 2 ")


def lose_in_mid_transfer(rank, strategy, fault):
    model = nn.Linear(3000, 3000)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with looseknit.distribute(model, optimizer, strategy, timeout=4) as job:
        for step in range(6):
            if (rank, step) == (2, 2):
                arguments = fault, job._group.meter
                threading.Thread(target=strike_once_sending, args=arguments, daemon=True).start()
            job.model(torch.randn(1, 3000)).mean().backward()
            optimizer.step()
    return model.bias.detach()


def strike_once_sending(fault, meter):
    before = meter.sent
    while meter.sent < before + 500_000:
        time.sleep(0.0002)
    os.kill(os.getpid(), SIGNALS[fault])


@pytest.mark.parametrize("strategy", ["local", "sgp", "allreduce"])
@pytest.mark.parametrize("fault", SIGNALS)
def test_a_loss_in_mid_transfer(strategy, fault):
    first, second, _ = outcomes(3, lose_in_mid_transfer, strategy, fault, absent=[2], seconds=60)
    if strategy in ("sgp", "allreduce"):
        assert all(str(error).startswith("Worker 2 ") for error in (first, second))
    else:
        assert torch.equal(first, second)


def lose_as_the_sum_begins(rank):
    model = nn.BatchNorm1d(1)
    with looseknit.distribute(model, torch.optim.SGD(model.parameters()), "local", timeout=2):
        model.running_mean.fill_(rank + 1)
        if rank == 2:
            collectives._Ring.add_up = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    return model.running_mean.item()


def test_buffers_are_the_survivors_mean_if_one_is_lost_as_the_sum_begins():
    assert outcomes(3, lose_as_the_sum_begins, absent=[2]) == [1.5, 1.5, None]


def pause(rank):
    model = nn.Linear(1, 1)
    with looseknit.distribute(model, torch.optim.SGD(model.parameters(), 1), timeout=2) as job:
        time.sleep(3 * rank)
        return job.sum(1)


def test_a_busy_worker_is_not_lost():
    assert outcomes(2, pause) == [2, 2]
