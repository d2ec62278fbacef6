"""`gossip` and `adpsgd` in memory, with steps and deliveries in any order."""

import functools
import random

import pytest
import torch
from support.memory import SimulatedClock, Wires, start_mixers

from looseknit.replica import Weights
from looseknit.strategies.adpsgd import ADPSGDMixer
from looseknit.strategies.gossip.mixer import GossipMixer
from looseknit.strategies.topologies import TOPOLOGIES

STARTS = {
    "gossip": functools.partial(GossipMixer, clock=SimulatedClock()),
    "adpsgd": functools.partial(ADPSGDMixer, topology=TOPOLOGIES["bipartite-exponential"]),
    "adpsgd-linear": functools.partial(ADPSGDMixer, topology=TOPOLOGIES["bipartite-linear"]),
}
each_strategy = pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)


def step_all(mixers, rounds):
    for _ in range(rounds):
        for mixer in mixers:
            mixer.step()


@each_strategy
@pytest.mark.parametrize("size", [1, 2, 3, 4, 7, 17])
@pytest.mark.parametrize("length", [5, 150_000])
def test_the_sum_of_the_models_is_the_sum_of_the_steps(start, size, length, device):
    chance, wires = random.Random(size), Wires(size, instant=False)
    models, mixers = start_mixers(wires, start, length, device)
    steps, total = torch.randn(4, length, device=device), torch.zeros(length, device=device)
    for _ in range(3):
        for _ in range(12 * size):
            rank, step = chance.randrange(size), chance.choice(steps)
            if chance.random() < 0.8:
                models[rank] += step
                total += step
                mixers[rank].step()
            else:
                mixers[rank].idle(0)
            for link in wires.links.values():
                if chance.random() < 0.3:
                    link.pass_on()
        wires.settle(mixers)
        torch.testing.assert_close(models.sum(0), total, atol=1e-3, rtol=1e-5)


@each_strategy
@pytest.mark.parametrize("size", [2, 3, 4, 5, 18])
def test_workers_reach_consensus(start, size):
    wires = Wires(size)
    models, mixers = start_mixers(wires, start, 300)
    models += torch.randn(models.shape, generator=torch.manual_seed(0))
    mean = models.mean(0)
    step_all(mixers, 100)
    wires.settle(mixers)
    torch.testing.assert_close(models, mean.expand_as(models), atol=1e-3, rtol=0)


@each_strategy
@pytest.mark.parametrize("fault", ["cut", "dead"])
def test_a_fault_leaves_the_other_links_mixing(start, fault):
    wires = Wires(4)
    models, mixers = start_mixers(wires, start, 300)
    models += torch.randn(models.shape)
    step_all(mixers, 1)
    for (rank, peer), link in wires.links.items():
        if {rank, peer} == {2, 3} or (fault == "dead" and 3 in (rank, peer)):
            link.cut("is gone")
    alive = 4 if fault == "cut" else 3
    step_all(mixers[:alive], 100)
    assert models[:alive].std(0).max() < 1e-3


@each_strategy
@pytest.mark.parametrize("seed", range(6))
def test_whoever_is_left_or_has_come_reaches_consensus(start, seed):
    chance = random.Random(seed)
    wires = Wires(chance.randint(2, 9))
    models, mixers = start_mixers(wires, start, 2_000)
    models += torch.randn(wires.size, 1)
    workers = dict(enumerate(zip(models, mixers, strict=True)))
    for rank in range(wires.size, wires.size + 20):
        if len(workers) > 1 and chance.random() < 0.6:
            wires.lose(lost := chance.choice(list(workers)))
            del workers[lost]
        else:
            network, model = wires.admit(rank), torch.full([2_000], chance.random())
            workers[network.id] = model, start(Weights([model]), network)
        step_all([mixer for _, mixer in workers.values() if chance.random() < 0.5], 1)
    mixers = [mixer for _, mixer in workers.values()]
    step_all(mixers, 100)
    wires.settle(mixers)
    models = torch.stack([model for model, _ in workers.values()])
    assert (models - models[0]).abs().max() < 1e-3


def test_a_newcomer_catches_up_before_it_moves_its_neighbours():
    wires = Wires(3)
    models, mixers = start_mixers(wires, STARTS["gossip"], 300)
    late = torch.full([300], -100.0)
    step_all([*mixers, STARTS["gossip"](Weights([late]), wires.admit(3))], 50)
    assert max(late.abs().max(), models.abs().max()) < 0.1


def test_gossip_goes_on_round_a_worker_that_never_answers():
    wires = Wires(4)
    models, mixers = start_mixers(wires, STARTS["gossip"], 300)
    models += torch.randn(models.shape)
    step_all(mixers[:3], 100)
    assert models[:3].std(0).max() < 1e-3
    assert len(wires.links[0, 3].sent) == 1


def test_an_adpsgd_pair_ends_at_its_mean():
    wires = Wires(2)
    models, mixers = start_mixers(wires, STARTS["adpsgd"], 1)
    models += torch.tensor([[0.0], [8.0]])
    step_all(mixers, 1)
    models[0] += 1  # a step taken while the reply is on its way is kept
    wires.settle(mixers)
    assert models.flatten().tolist() == [5, 4]
