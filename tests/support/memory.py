"""Workers in one process, whose messages arrive when the test says so."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from looseknit.cluster.link import Link
from looseknit.strategies.weights import Weights


class MemoryLink(Link):
    def __init__(self, wires, rank, peer, capacity):
        super().__init__(peer)
        self.wires, self.rank, self.capacity = wires, rank, capacity
        self.in_flight, self.sent = deque(), []

    def send(self, message):
        assert len(message.body) <= self.capacity
        if not self.fault:
            self.in_flight.append(message)
            self.sent.append(len(message.body))
        if self.wires.instant:
            self.deliver()

    def deliver(self):
        while self.in_flight:
            other_end = self.wires.link(self.peer, self.rank, self.capacity)
            other_end._inbox.put(self.in_flight.popleft())


class Wires:
    def __init__(self, size, instant=True):
        self.size, self.instant, self.links = size, instant, {}
        self.networks = [_Network(self, rank, size) for rank in range(size)]

    def link(self, rank, peer, capacity):
        return self.links.setdefault((rank, peer), MemoryLink(self, rank, peer, capacity))

    def settle(self, mixers):
        self.instant, was_instant = True, self.instant
        for link in list(self.links.values()):
            link.deliver()
        with ThreadPoolExecutor(len(mixers)) as pool:
            list(pool.map(lambda mixer: mixer.settle([]), mixers))
        self.instant = was_instant


@dataclass
class _Network:
    wires: Wires
    rank: int
    size: int
    timeout: float = 60

    def link(self, peer, capacity):
        return self.wires.link(self.rank, peer, capacity)


def start_mixers(wires, start, length, device="cpu"):
    """Each worker's model is a row of zeros."""
    models = torch.zeros(wires.size, length, device=device)
    pairs = zip(models, wires.networks, strict=True)
    return models, [start(Weights([row]), network) for row, network in pairs]
