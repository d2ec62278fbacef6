"""Packets between the workers of one process."""

from looseknit.cluster.runtime import Runtime
from looseknit.cluster.transport.transport import Pieces, Receiver


class MemoryNetwork:
    """Every packet arrives at once. A subclass may delay or drop them."""

    def __init__(self) -> None:
        self.transports: dict[str, MemoryTransport] = {}

    def carry(self, sender: str, address: str, packet: bytes) -> None:
        source, target = self.transports[sender], self.transports[address]
        if target.is_closed:
            source.runtime.call(lambda: source.receiver.on_end(address))
        else:
            target.runtime.call(lambda: target.receiver.on_packet(sender, memoryview(packet)))

    def reconnect(self, sender: str, address: str) -> None:
        pass


class MemoryTransport:
    may_relay, is_online, refusal = True, True, ""

    def __init__(self, network: MemoryNetwork, runtime: Runtime) -> None:
        self.address, self.runtime, self.is_closed = f"p{len(network.transports)}", runtime, False
        self._network = network
        network.transports[self.address] = self

    def start(self, receiver: Receiver) -> None:
        self.receiver = receiver

    def send(self, address: str, packet: Pieces) -> None:
        self._network.carry(self.address, address, b"".join(packet))

    def reconnect(self, address: str) -> None:
        self._network.reconnect(self.address, address)

    def close(self) -> None:
        self.is_closed = True
