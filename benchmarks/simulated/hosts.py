"""Virtual hosts with one worker each, and the faults that can strike them."""

import contextlib
import itertools
import logging
import random
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from unittest import mock

from looseknit.cluster.control.memory import MemoryCoordinator
from looseknit.cluster.environment import Environment, given_environment
from looseknit.cluster.transport.memory import MemoryTransport
from simulated.network import FaultyCoordinator, FaultyNetwork
from simulated.world import Process, World

Undo = Callable[[], None]


@dataclass(eq=False)
class Host:
    rank: int
    process: Process
    address: str
    outcome: object = None
    """What its function returned or raised."""


class Hosts:
    """The coordinator is on the first, though not in its worker's process."""

    def __init__(self, founders: int, chance: random.Random, latency: float = 0.001) -> None:
        self.world, self.all, self.trace = World(), list[Host](), list[str]()
        self.network = FaultyNetwork(self.world, chance, latency)
        self._founders, self._coordinator, self._outages = founders, MemoryCoordinator(), 0
        self._partitions: list[tuple[Collection[Host], bool]] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """What the workers log goes to the trace."""
        handler = mock.Mock(level=0, handle=lambda record: self.note(record.getMessage()))
        logs = dict(handlers=[handler], propagate=False, level=logging.WARNING)
        logger = logging.getLogger("looseknit")
        with mock.patch.multiple(logger, **logs), contextlib.closing(self.world):
            yield

    def note(self, text: str) -> None:
        if not self.world.is_over:
            self.trace.append(f"{self.world.now:8.3f}  {text}")

    def start(self, rank: int, function: Callable[[], object]) -> Host:
        process = Process(self.world)
        transport = MemoryTransport(self.network, process)
        self.all.append(host := Host(rank, process, transport.address))
        for side, both_ways in self._partitions:
            self.network.cut(_pairs(side, [host], both_ways))
        coordinator = FaultyCoordinator(self._coordinator, process, lambda: self._coordinates(host))
        size = max(self._founders, rank + 1)

        def live() -> None:
            given_environment.set(
                Environment(rank, size, process, coordinator, lambda _: transport)
            )
            try:
                host.outcome = function()
                self.note(f"Worker {rank} finishes.")
            except Exception as error:
                host.outcome = error
                self.note(f"Worker {rank} raises {type(error).__name__}: {error}")
            process.sleep(0.001)
            self.kill(host)

        process.spawn(live)
        return host

    def kill(self, host: Host) -> None:
        if not host.process.is_dead:
            host.process.is_dead = True
            self.network.end(host.address)

    def power_off(self, host: Host) -> None:
        if not host.process.is_dead:
            host.process.is_dead = True
            self.network.powered_off.add(host.address)

    def cut(self, one: Host, other: Host, both_ways: bool = True) -> Undo:
        self.network.cut(pairs := _pairs([one], [other], both_ways))
        return lambda: self.network.repair(pairs)

    def partition(self, side: Collection[Host], both_ways: bool = True) -> Undo:
        """One way, that side can hear and cannot speak. Newcomers are on the other."""

        def pairs() -> list[tuple[str, str]]:
            return _pairs(side, [host for host in self.all if host not in side], both_ways)

        def repair() -> None:
            self._partitions.remove((side, both_ways))
            self.network.repair(pairs())

        self._partitions.append((side, both_ways))
        self.network.cut(pairs())
        return repair

    def stop_coordinator(self) -> Undo:
        self._outages += 1
        return lambda: setattr(self, "_outages", self._outages - 1)

    def _coordinates(self, host: Host) -> bool:
        pair, cuts = (host.address, self.all[0].address), self.network.cuts
        is_cut = cuts[pair] or cuts[pair[::-1]] or pair[1] in self.network.powered_off
        return not self._outages and not is_cut


def _pairs(some: Collection[Host], others: Collection[Host], both: bool) -> list[tuple[str, str]]:
    pairs = [(a.address, b.address) for a, b in itertools.product(some, others)]
    return pairs + [pair[::-1] for pair in pairs if both]
