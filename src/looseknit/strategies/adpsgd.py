"""Asynchronous decentralized parallel SGD."""

from dataclasses import dataclass

import torch

from looseknit.cluster.cluster import Cluster
from looseknit.cluster.link import Link, Network
from looseknit.cluster.message import Message
from looseknit.errors import UsageError
from looseknit.strategies.base import Mixer, Strategy
from looseknit.strategies.mailbox import Mailbox, flush, patience
from looseknit.strategies.topologies import TOPOLOGIES, Topology, find_topology
from looseknit.strategies.weights import Weights


@dataclass(frozen=True, kw_only=True)
class ADPSGD(Strategy):
    """AD-PSGD (Lian et al., 2018): pairs average while gradients are being computed.

    Even ranks are active: each sends its weights to one odd, passive neighbour at a time. Between
    two steps that one moves to the pair's mean, and sends back the opposite move. Nobody waits.
    """

    name = "adpsgd"
    topology: str = "bipartite-exponential"

    def __post_init__(self) -> None:
        if not find_topology(self.topology).bipartite:
            bipartite = " or ".join(name for name, kind in TOPOLOGIES.items() if kind.bipartite)
            raise UsageError(
                f"adpsgd needs bipartite rounds, not {self.topology}. Use {bipartite}."
            )

    def _start(self, weights: Weights, cluster: Cluster) -> Mixer:
        return start_adpsgd(weights, cluster, TOPOLOGIES[self.topology])


def start_adpsgd(weights: Weights, network: Network, topology: Topology) -> Mixer:
    peers = topology.neighbours(network.rank, network.size)
    mailboxes = [Mailbox(network.link(peer, weights.scratch.nbytes)) for peer in peers]
    kind = _Passive if network.rank % 2 else _Active
    return kind(weights, mailboxes, patience(network, weights.scratch.nbytes))


class _Side(Mixer):
    free_running = True

    def __init__(self, weights: Weights, mailboxes: list[Mailbox], timeout: float) -> None:
        super().__init__(weights)
        self._mailboxes, self._timeout = mailboxes, timeout


class _Active(_Side):
    _asked: Mailbox | None = None

    def step(self) -> None:
        self._land()
        if self._asked is None and (up := [box for box in self._mailboxes if not box.link.fault]):
            self._asked, self._mailboxes = up[0], up[1:] + up[:1]
            self._asked.link.send(Message.of_vector(self.weights.read()))

    def idle(self, rounds: int) -> None:
        self.step()

    def settle(self, steps: list[int]) -> None:
        flush(self._mailboxes, self._timeout)
        self._land()
        self._asked = None

    def _land(self) -> None:
        if self._asked is None:
            return
        if (reply := self._asked.take()) is not None:
            self.weights.add(reply.vector(self.weights.scratch.dtype))
        if reply is not None or self._asked.link.fault:
            self._asked = None


class _Passive(_Side):
    def step(self) -> None:
        for mailbox in self._mailboxes:
            if (request := mailbox.take()) is not None:
                self._average(mailbox.link, request)

    def idle(self, rounds: int) -> None:
        self.step()

    def settle(self, steps: list[int]) -> None:
        flush(self._mailboxes, self._timeout)
        for mailbox in self._mailboxes:
            mailbox.take()  # unanswered, so it has moved nobody

    def _average(self, link: Link, request: Message) -> None:
        ours = self.weights.read()
        their_move = ours.sub_(request.vector(ours.dtype).to(ours.device)).div_(2)
        link.send(Message.of_vector(their_move))
        self.weights.add(torch.neg(their_move, out=their_move))
