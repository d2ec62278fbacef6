import pytest
import torch
from support.memory import Wires

from looseknit.strategies.pushsum import PushSum, metropolis_shares
from looseknit.strategies.topologies import TOPOLOGIES


def start(size, name, **options):
    values = torch.randn(size, 8, dtype=torch.float64, generator=torch.manual_seed(size))
    pairs = zip(values, Wires(size).networks, strict=True)
    return values, [PushSum(x.clone(), net, TOPOLOGIES[name], **options) for x, net in pairs]


def mix(workers, rounds, peers=1):
    for _ in range(rounds):
        for worker in workers:
            worker.push(peers)
        for worker in workers:
            worker.pull()


@pytest.mark.parametrize("name", TOPOLOGIES)
@pytest.mark.parametrize("size", [1, 2, 3, 5, 8, 33])
@pytest.mark.parametrize("delay", [0, 2])
def test_mixing_conserves_x_and_w_with_messages_in_flight(name, size, delay):
    values, workers = start(size, name, delay=delay)
    for peers in (1, 1, 2, 3, 1, 2):
        mix(workers, 1, peers)
        held = (pair for each in workers for pair in [(each.x, each.w), *each.in_flight()])
        xs, ws = zip(*held, strict=True)
        torch.testing.assert_close(sum(xs), values.sum(0))
        assert sum(ws) == pytest.approx(size)


@pytest.mark.parametrize("name", TOPOLOGIES)
@pytest.mark.parametrize("size", [1, 2, 3, 5, 8])
@pytest.mark.parametrize("delay", [0, 1])
def test_every_worker_reaches_the_mean(name, size, delay):
    values, workers = start(size, name, delay=delay)
    mix(workers, 400)
    for worker in workers:
        torch.testing.assert_close(worker.x / worker.w, values.mean(0), atol=1e-4, rtol=0)


def test_256_workers_reach_the_exact_mean_in_8_rounds():
    values, workers = start(256, "n-peer-exponential")
    mix(workers, 8)
    for worker in workers:
        torch.testing.assert_close(worker.x / worker.w, values.mean(0))


@pytest.mark.parametrize("name", [name for name, kind in TOPOLOGIES.items() if kind.two_way])
@pytest.mark.parametrize("size", [2, 3, 5, 8, 9])
def test_symmetric_rounds_keep_w_at_one(name, size):
    values, workers = start(size, name, shares=metropolis_shares)
    mix(workers, 7, peers=2)
    assert [worker.w for worker in workers] == pytest.approx([1] * size)
    torch.testing.assert_close(sum(worker.x for worker in workers), values.sum(0))
