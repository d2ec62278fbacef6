"""Real mixers behind simulated traffic shapers, on a clock of the test's own."""

import statistics

import pytest
import torch
from support.memory import ShapedWires, SimulatedClock
from torch.utils._python_dispatch import TorchDispatchMode

from looseknit.replica import Weights
from looseknit.strategies.gossip import workspace
from looseknit.strategies.gossip.mixer import GossipMixer

SHAPES = [(128, 256), (256, 128), (96, 48, 3, 3), (128,)]
COUNT = sum(torch.Size(shape).numel() for shape in SHAPES)
STEP = 0.1
BURST = 30_000  # as many bits a weight as 128 KB are for a model of 450,000


class Job:
    def __init__(self, size, bits, burst=BURST, latency=0.0, device="cpu"):
        self.wires = ShapedWires(size, bits * COUNT / 8 / STEP, burst, latency)
        self.clock = SimulatedClock(lambda: self.wires.now)
        self.models, self.mixers, self.pauses, self.device = {}, {}, self.clock.pauses, device
        for network in self.wires.networks:
            self.start(network, torch.randn(COUNT, generator=torch.manual_seed(1)))

    def start(self, network, values):
        self.models[network.id] = values = values.to(self.device, copy=True)
        pieces = values.split([torch.Size(shape).numel() for shape in SHAPES])
        weights = Weights(piece.view(shape) for piece, shape in zip(pieces, SHAPES, strict=True))
        self.mixers[network.id] = GossipMixer(weights, network, clock=self.clock)

    def run(self, steps):
        """Returns the messages' delays, and the bytes sent over each link."""
        before = {key: sum(link.sent) for key, link in self.wires.links.items()}
        self.wires.delays.clear()
        for _ in range(steps):
            for mixer in self.mixers.values():
                self.wires.advance((STEP + sum(self.pauses[-1:])) / len(self.mixers))
                mixer.step()
        sent = {key: sum(link.sent) - before.get(key, 0) for key, link in self.wires.links.items()}
        return self.wires.delays, sent

    def stacked(self):
        return torch.stack(list(self.models.values()))

    def scatter(self):
        torch.manual_seed(0)
        for model in self.models.values():
            model += torch.randn(COUNT).to(self.device)


@pytest.mark.parametrize(
    ("bits", "burst", "latency"),
    [(0.05, BURST, 0), (0.25, BURST, 0.04), (0.25, 0, 0), (2, BURST, 0)],
)
def test_a_link_is_kept_full_and_its_queue_short(bits, burst, latency):
    job = Job(3, bits, burst, latency)
    job.run(100)
    delays, sent = job.run(150)
    assert 0.7 < 8 * sum(sent.values()) / (3 * 150 * COUNT) / bits < 1.15
    assert statistics.fmean(delays) < 1.1 * STEP
    assert min(sent.values()) > 0.3 * max(sent.values())


def test_the_rate_follows_a_link_that_changes():
    job = Job(2, bits=1)
    for factor in (1, 1 / 8, 8):
        job.wires.rate *= factor
        job.run(90)
        _, sent = job.run(50)
        assert sent[0, 1] / (50 * STEP) == pytest.approx(job.wires.rate, rel=0.35)


@pytest.mark.parametrize("halved", [False, True])
def test_coarse_messages_keep_the_mean_and_lose_nothing(halved, device, monkeypatch):
    monkeypatch.setattr(workspace, "_LARGE_MODEL", 0 if halved else 2 * COUNT)
    job = Job(2, bits=0.35, device=device)
    job.scatter()
    mean = job.stacked().mean(0)
    job.run(300)
    job.wires.settle(list(job.mixers.values()))
    torch.testing.assert_close(job.stacked().mean(0), mean, atol=1e-4, rtol=0)
    assert (job.stacked() - mean).abs().max() < 2e-3


def test_a_death_costs_few_bytes_and_moves_nobody_far():
    job = Job(8, bits=1)
    job.run(10)
    start, old = job.models[0].clone(), set(job.wires.links)
    job.wires.lose(3)
    del job.mixers[3], job.models[3]
    for _ in range(20):
        job.run(3)
        assert (job.stacked() - start).std() < 0.005
    opened = [link for key, link in job.wires.links.items() if key not in old]
    assert 0 < len(opened) <= 4  # two links, each with two ends
    assert all(len(link.sent) > 6 for link in opened)  # and they are mixing by now
    assert all(8 * sum(link.sent[:3]) < 6 * COUNT for link in opened)


def test_workers_slow_down_only_for_a_link_too_thin_to_keep_them_together():
    thin, hopeless = Job(2, bits=0.02, burst=0), Job(2, bits=0.001, burst=0)
    thin.run(300)
    hopeless.run(500)
    _, sent = hopeless.run(1000)
    assert not thin.pauses
    assert 8 * sent[0, 1] / (1000 * COUNT) > 1.5 * 0.001


def test_a_step_never_needs_a_number_from_the_device():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.add(operation)
            return operation(*args, **kwargs or {})

    seen, job = set(), Job(2, bits=4)
    job.scatter()
    with Watch():
        job.run(30)
    waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert torch.ops.aten.linalg_qr.default in seen
    assert [operation for operation in seen if waiting & set(operation.tags)] == []
