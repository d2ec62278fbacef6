"""Workers in one process, whose messages arrive when the test says so."""

import heapq
import math
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from looseknit.cluster.control.events import Admit, Join, Lose
from looseknit.cluster.control.membership import NOBODY, Membership
from looseknit.cluster.transport.link import Link
from looseknit.replica import Weights
from support.workers import wait_until


class SimulatedClock:
    """Coding takes no time by it, and it notes a pause without making it."""

    def __init__(self, now=lambda: 0.0):
        self.monotonic, self.thread_time, self.pauses = now, lambda: 0.0, []
        self.sleep = self.pauses.append


class MemoryLink(Link):
    def __init__(self, wires, rank, peer, name):
        super().__init__(peer)
        self.wires, self.rank, self.name = wires, rank, name
        self.in_flight, self.sent = deque(), []

    def send(self, message):
        if not self.fault:
            message.stamp(self.wires.now)
            self.in_flight.append(message)
            self.sent.append(len(message.body))
            self.wires.carry(self, message)

    def _await_mail(self):
        wait_until(lambda: self.has_mail() or self.fault, pause=0.0005)

    def pass_on(self, messages=None):
        for _ in range(len(self.in_flight) if messages is None else messages):
            other_end = self.wires.link(self.peer, self.rank, self.name)
            other_end.deliver(self.in_flight.popleft(), self.wires.now)


class Wires:
    def __init__(self, size, instant=True):
        self.size, self.instant, self.links = size, instant, {}
        self.membership, self.now = Membership.founded_by(list(map(str, range(size)))), 0.0
        self.networks = [_Network(self, rank, size) for rank in range(size)]

    def carry(self, link, message):
        if self.instant:
            link.pass_on()

    def link(self, rank, peer, name):
        key = (rank, peer) if name.rpartition(" ")[2] in ("", "0") else (rank, peer, name)
        self._cut_if_lost(link := self.links.setdefault(key, MemoryLink(self, rank, peer, name)))
        return link

    def _cut_if_lost(self, link):
        if link.peer in self.membership.lost:
            link.cut("is gone")

    def lose(self, worker):
        self.membership = self.membership.after(Lose(worker, "is gone"))
        for link in self.links.values():
            self._cut_if_lost(link)

    def admit(self, rank):
        """Returns the newcomer's network."""
        joined = self.membership.after(Join(str(self.membership.version), rank, NOBODY, ""))
        worker = joined.candidates[-1]
        self.membership = joined.after(Admit(joined.leader, worker, 0))
        return _Network(self, worker, self.size)

    def settle(self, mixers):
        self.instant, was_instant = True, self.instant
        for link in list(self.links.values()):
            link.pass_on()
        with ThreadPoolExecutor(len(mixers)) as pool:
            list(pool.map(lambda mixer: mixer.settle([]), mixers))
        self.instant = was_instant


class ShapedWires(Wires):
    """Each worker's links share one token bucket, as behind `tc tbf`. Time is `now`."""

    def __init__(self, size, rate, burst, latency=0.0):
        super().__init__(size, instant=False)
        self.rate, self.burst, self.latency = rate, burst, latency
        self.delays, self._arriving, self._empty_at = [], [], defaultdict(lambda: -math.inf)

    def carry(self, link, message):
        if self.instant:
            return link.pass_on()
        full_at = self.now - self.burst / self.rate
        empty_at = max(self._empty_at[link.rank], full_at) + len(message.data) / self.rate
        self._empty_at[link.rank], leaves = empty_at, max(empty_at, self.now)
        self.delays.append(leaves - self.now)
        heapq.heappush(self._arriving, (leaves + self.latency, len(self.delays), link))

    def advance(self, seconds):
        end = self.now + seconds
        while self._arriving and self._arriving[0][0] <= end:
            self.now, _, link = heapq.heappop(self._arriving)
            link.pass_on(1)
        self.now = end

    def settle(self, mixers):
        self._arriving.clear()
        super().settle(mixers)


@dataclass
class _Network:
    wires: Wires
    id: int
    founders: int

    @property
    def views(self):
        return self.wires.membership.views

    @property
    def version(self):
        return self.wires.membership.version

    def link(self, peer, name=""):
        return self.wires.link(self.id, peer, name)


def start_mixers(wires, start, length, device="cpu"):
    """Each worker's model is a row of zeros."""
    models = torch.zeros(wires.size, length, device=device)
    pairs = zip(models, wires.networks, strict=True)
    return models, [start(Weights([row]), network) for row, network in pairs]
