"""Asynchronous decentralized parallel SGD."""

from dataclasses import dataclass
from typing import NamedTuple

from looseknit.cluster.cluster import Cluster
from looseknit.cluster.limits import SLOWEST_RATE
from looseknit.cluster.link import Link, Network
from looseknit.cluster.membership import View
from looseknit.cluster.message import Message
from looseknit.errors import UsageError
from looseknit.replica import Replica, Weights
from looseknit.strategies.base import Mixer, Strategy
from looseknit.strategies.mailbox import Mailbox, flush
from looseknit.strategies.neighbourhood import Neighbourhood, Opening
from looseknit.strategies.topologies import TOPOLOGIES, Topology, find_topology


@dataclass(frozen=True, kw_only=True)
class ADPSGD(Strategy):
    """AD-PSGD (Lian et al., 2018): pairs average while gradients are being computed.

    In the order of ranks, every other worker is active: each sends its weights to one passive
    neighbour at a time. Between two steps that one moves to the pair's mean, and sends back the
    opposite move. Nobody waits.
    """

    name = "adpsgd"
    _free_running = True
    topology: str = "bipartite-exponential"

    def __post_init__(self) -> None:
        if not find_topology(self.topology).bipartite:
            bipartite = " or ".join(name for name, kind in TOPOLOGIES.items() if kind.bipartite)
            raise UsageError(
                f"adpsgd needs bipartite rounds, not {self.topology}. Use {bipartite}."
            )

    def _start(self, replica: Replica, cluster: Cluster) -> Mixer:
        return ADPSGDMixer(replica.weights, cluster, TOPOLOGIES[self.topology])


class _Edge(NamedTuple):
    mailbox: Mailbox
    active: bool


class ADPSGDMixer(Mixer):
    """A message is a fragment and its index. Each is averaged by itself, as soon as it is here."""

    def __init__(self, weights: Weights, network: Network, topology: Topology) -> None:
        super().__init__(weights)

        def plan(view: View) -> dict[int, bool]:
            place = view.workers.index(network.id)
            places = topology.neighbours(place, len(view.workers))
            return {view.workers[other]: place % 2 == 0 for other in places}

        def open_edge(opening: Opening, active: bool) -> _Edge:
            return _Edge(Mailbox(opening.link), active)

        self._network = network
        self._capacity = weights.fragments[0].stop * weights.dtype.itemsize
        self._neighbourhood = Neighbourhood(network, plan, self._capacity, open_edge)
        self._asked: Mailbox | None = None
        self._turn = 0

    def step(self) -> None:
        self._neighbourhood.follow()
        self.idle(0)

    def idle(self, rounds: int) -> None:
        self._land()
        edges = self._neighbourhood.edges()
        for mailbox, active in edges:
            while not active and (request := mailbox.take()) is not None:
                self._average(mailbox.link, request)
        if self._asked is None and edges and edges[0].active:
            self._asked = edges[self._turn % len(edges)].mailbox
            for index, fragment in enumerate(self.weights.fragments):
                self._asked.link.send(Message.of_vector(self.weights.read(fragment), index))
            self._turn += 1

    def settle(self, steps: list[int]) -> None:
        self._neighbourhood.follow(self._network.version)
        mailboxes = [edge.mailbox for edge in self._neighbourhood.edges()]
        flush(mailboxes, self._network.timeout + len(mailboxes) * self._capacity / SLOWEST_RATE)
        self._land()
        self._asked = None
        for mailbox in mailboxes:
            while mailbox.take() is not None:
                pass  # unanswered, so it has moved nobody

    def _land(self) -> None:
        fragments = self.weights.fragments
        while self._asked is not None and (reply := self._asked.take()) is not None:
            self.weights.add(fragments[int(reply.number)], reply.vector(self.weights.dtype))
            if reply.number == len(fragments) - 1:
                self._asked = None
        if self._asked is not None and self._asked.link.fault:
            self._asked = None

    def _average(self, link: Link, request: Message) -> None:
        fragment = self.weights.fragments[int(request.number)]
        ours = self.weights.read(fragment)
        their_move = ours.sub_(request.vector(ours.dtype).to(ours.device)).div_(2)
        their_move.nan_to_num_(0, 0, 0)  # a worker on a GPU learns late that it has diverged
        link.send(Message.of_vector(their_move, request.number))
        self.weights.add(fragment, their_move.neg_())
