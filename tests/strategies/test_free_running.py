"""`gossip` and `adpsgd` in memory, with steps and deliveries in any order."""

import functools
import random

import pytest
import torch
from support.memory import Wires, start_mixers

from looseknit.replica import Weights
from looseknit.strategies.adpsgd import ADPSGDMixer
from looseknit.strategies.gossip.mixer import GossipMixer
from looseknit.strategies.topologies import TOPOLOGIES

STARTS = {
    "gossip": GossipMixer,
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
@pytest.mark.parametrize("length", [5, 150_000])  # the long one is coded in under a bit a number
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
@pytest.mark.parametrize("size", [2, 3, 4, 5, 256])
def test_workers_reach_consensus(start, size):
    if size == 256 and start is STARTS["adpsgd-linear"]:
        size = 32  # it has a link to half of all workers
    wires = Wires(size)
    models, mixers = start_mixers(wires, start, 300)
    models += torch.randn(models.shape, generator=torch.manual_seed(0))
    mean = models.mean(0)
    step_all(mixers, 100)
    wires.settle(mixers)
    torch.testing.assert_close(models, mean.expand_as(models), atol=1e-3, rtol=0)


def test_gossip_loses_nothing_to_coarse_messages():
    wires = Wires(4)
    models, mixers = start_mixers(wires, GossipMixer, 100_000)
    models += torch.randn(models.shape, generator=torch.manual_seed(0))
    mean = models.mean(0)
    step_all(mixers, 600)
    assert max(wires.links[0, 1].sent) < 100_000 * 4 / 20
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
@pytest.mark.parametrize("seed", range(10))
def test_whoever_is_left_or_has_come_reaches_consensus(start, seed):
    chance = random.Random(seed)
    wires = Wires(chance.randint(2, 20))
    models, mixers = start_mixers(wires, start, 20_000)
    models += torch.randn(wires.size, 1)
    workers = dict(enumerate(zip(models, mixers, strict=True)))
    for rank in range(wires.size, wires.size + 20):
        if len(workers) > 1 and chance.random() < 0.6:
            wires.lose(lost := chance.choice(list(workers)))
            del workers[lost]
        else:
            network, model = wires.admit(rank), torch.full([20_000], chance.random())
            workers[network.id] = model, start(Weights([model]), network)
        step_all([mixer for _, mixer in workers.values() if chance.random() < 0.5], 1)
    mixers = [mixer for _, mixer in workers.values()]
    step_all(mixers, 100)
    wires.settle(mixers)
    models = torch.stack([model for model, _ in workers.values()])
    assert (models - models[0]).abs().max() < 1e-3


def test_a_newcomer_catches_up_before_it_moves_its_neighbours():
    wires = Wires(3)
    models, mixers = start_mixers(wires, GossipMixer, 300)
    late = torch.full([300], -100.0)
    step_all([*mixers, GossipMixer(Weights([late]), wires.admit(3))], 50)
    assert max(late.abs().max(), models.abs().max()) < 0.1


def test_gossip_goes_on_round_a_worker_that_never_answers():
    wires = Wires(4)
    models, mixers = start_mixers(wires, GossipMixer, 300)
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


def test_gossip_sizes_its_messages_to_the_link():
    def last_message(bytes_a_second):
        now, wires = [0.0], Wires(2)
        start = functools.partial(GossipMixer, clock=lambda: now[0])
        models, mixers = start_mixers(wires, start, 1_000_000)
        wires.links[1, 0].arrival_rate = bytes_a_second
        for _ in range(5):
            now[0] += 0.1
            models += torch.randn(models.shape)
            step_all(mixers, 1)
        return wires.links[0, 1].sent[-1]

    slow, middling, fast = map(last_message, (1e5, 3e6, 1e10))
    assert slow < middling < fast
    assert middling == pytest.approx(3e6 * 0.1 / 4, rel=0.1)


@pytest.mark.parametrize(("size", "links"), [(1, 0), (2, 1), (3, 2), (4, 2), (64, 6), (256, 8)])
def test_gossip_has_few_links_and_both_ends_know_them(size, links):
    for rank in range(size):
        assert len(neighbours(rank, size)) == links
        assert all(rank in neighbours(peer, size) for peer in neighbours(rank, size))
