"""Real signals. Nobody waits for ever, and the free-running strategies go on."""

import os
import signal
import time

import pytest
import torch
from support.workers import outcomes
from torch import nn

import looseknit

SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}


def train_and_lose(rank, strategy, fault, victim):
    model = nn.Linear(300, 300)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with looseknit.distribute(model, optimizer, strategy, timeout=4) as job:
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


@pytest.mark.parametrize("strategy", ["gossip", "adpsgd", "local"])
@pytest.mark.parametrize("fault", ["raise", "kill", "freeze"])
def test_survivors_agree_on_one_model(strategy, fault):
    survivors = lose(strategy, fault)
    for weights, present in survivors:
        assert torch.equal(weights, survivors[0][0])
        assert present == ["0", "1", "3"]


@pytest.mark.parametrize("strategy", ["sgp", "allreduce"])
@pytest.mark.parametrize("fault", ["raise", "kill", "freeze"])
def test_lock_step_strategies_stop(strategy, fault):
    assert all(isinstance(error, looseknit.WorkerLostError) for error in lose(strategy, fault))


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_losing_the_worker_that_holds_the_store_stops_the_rest(fault):
    for error in lose("gossip", fault, victim=0):
        assert isinstance(error, looseknit.WorkerLostError)
        assert "coordinator" in str(error)


def pause(rank):
    model = nn.Linear(1, 1)
    with looseknit.distribute(model, torch.optim.SGD(model.parameters(), 1), timeout=2) as job:
        time.sleep(5 * rank)
        return job.sum(1)


def test_a_busy_worker_is_not_lost():
    assert outcomes(2, pause) == [2, 2]
