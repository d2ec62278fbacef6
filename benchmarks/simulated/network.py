"""A network and a coordinator that fail as real ones do."""

import random
from collections import Counter
from dataclasses import dataclass, field

from looseknit.cluster.control.coordinator import CoordinatorError
from looseknit.cluster.control.memory import MemoryCoordinator
from looseknit.cluster.transport.memory import MemoryNetwork
from simulated.world import Process, World


@dataclass
class _Connection:
    free_at: float = 0.0
    is_reset: bool = False
    held: list[bytes] | None = None
    """Sent into a cut. As TCP does, it delivers them some time after the repair."""
    held_since: float = 0.0


@dataclass
class FaultyNetwork(MemoryNetwork):
    world: World
    chance: random.Random
    latency: float
    extra_delay: float = 0.0
    cuts: Counter = field(default_factory=Counter)
    """By sender and receiver, how many faults are blocking that way."""
    rejects: bool = False
    """Whether a cut drops what is sent into it, as a firewall that rejects does."""
    powered_off: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        super().__init__()
        self._connections: dict[tuple[str, str], _Connection] = {}

    def carry(self, sender: str, address: str, packet: bytes) -> None:
        pair = sender, address
        connection = self._connections.setdefault(pair, _Connection())
        if self.transports[sender].is_closed or address in self.powered_off:
            return
        if self.cuts[pair] and self.rejects:
            return
        if self.cuts[pair] or connection.held is not None:
            if connection.held is None:
                connection.held, connection.held_since = [], self.world.now
            connection.held.append(packet)
        elif self.transports[address].is_closed:
            if not self.cuts[address, sender]:
                self._tell(sender, "on_end", address)
        else:
            self._deliver(pair, connection, packet)

    def reconnect(self, sender: str, address: str) -> None:
        if not self.cuts[sender, address] and not self.cuts[address, sender]:
            for pair in (sender, address), (address, sender):
                if pair in self._connections and self._connections[pair].held is not None:
                    self._connections[pair] = _Connection()

    def cut(self, pairs: list[tuple[str, str]]) -> None:
        self.cuts.update(pairs)

    def repair(self, pairs: list[tuple[str, str]]) -> None:
        self.cuts.subtract(pairs)
        for pair in pairs:
            if (connection := self._connections.get(pair)) and connection.held is not None:
                backoff = self.chance.random() * (self.world.now - connection.held_since)
                self.world.at(
                    self.world.now + backoff, lambda p=pair, c=connection: self._resend(p, c)
                )

    def reset(self, share: float) -> None:
        for (sender, address), connection in list(self._connections.items()):
            if self.chance.random() < share:
                connection.is_reset = True
                del self._connections[sender, address]
                self._tell(sender, "on_reset", address)

    def end(self, address: str) -> None:
        """Its process has ended, and the system closes its connections."""
        self.transports[address].is_closed = True
        for pair, connection in self._connections.items():
            is_open = not (self.cuts[pair] or self.cuts[pair[::-1]]) and connection.held is None
            if pair[0] == address and is_open:
                self._tell(pair[1], "on_end", address, after=connection.free_at)

    def _resend(self, pair: tuple[str, str], connection: _Connection) -> None:
        if not self.cuts[pair] and connection.held is not None:
            packets, connection.held = connection.held, None
            for packet in packets:
                self._deliver(pair, connection, packet)

    def _deliver(self, pair: tuple[str, str], connection: _Connection, packet: bytes) -> None:
        target = self.transports[pair[1]]
        delay = (self.latency + self.extra_delay) * (0.5 + self.chance.random())
        connection.free_at = max(connection.free_at, self.world.now + delay)

        def arrive() -> None:
            if not connection.is_reset and not target.is_closed and hasattr(target, "receiver"):
                target.receiver.on_packet(pair[0], memoryview(packet))

        self.world.at(connection.free_at, arrive, target.runtime)

    def _tell(self, whom: str, news: str, about: str, after: float = 0.0) -> None:
        target = self.transports[whom]

        def tell() -> None:
            if not target.is_closed and hasattr(target, "receiver"):
                getattr(target.receiver, news)(about)

        self.world.at(max(after, self.world.now + self.latency), tell, target.runtime)


class FaultyCoordinator:
    """One process's way to the coordinator, which is on the first worker's host."""

    def __init__(self, shared: MemoryCoordinator, process: Process, is_reachable) -> None:
        self._shared, self._process, self._is_reachable = shared, process, is_reachable

    def __getattr__(self, name: str):
        def call(*arguments):
            self._process.sleep(0.002)
            if not self._is_reachable():
                self._process.sleep(1.0)
                raise CoordinatorError("The coordinator cannot be reached.")
            return getattr(self._shared, name)(*arguments)

        return call

    def close(self) -> None:
        pass
