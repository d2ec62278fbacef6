"""Asynchronous decentralized parallel SGD."""

import functools
from dataclasses import dataclass

from looseknit.cluster.control.membership import MemberView
from looseknit.cluster.group import Group
from looseknit.cluster.transport.link import Network
from looseknit.cluster.transport.message import Message
from looseknit.errors import UsageError
from looseknit.replica import Replica, Weights
from looseknit.strategies.base import Mixer, Strategy
from looseknit.strategies.mailbox import Mailbox
from looseknit.strategies.neighbourhood import Neighbourhood, Opening
from looseknit.strategies.policies import FREE_RUNNING
from looseknit.strategies.topologies import TOPOLOGIES, Topology, find_topology


@dataclass(frozen=True, kw_only=True)
class ADPSGD(Strategy):
    """AD-PSGD (Lian et al., 2018): pairs average while gradients are being computed.

    In the order of ranks, every other worker is active: each sends its weights to one passive
    neighbour at a time. Between two steps that one moves to the pair's mean, and sends back the
    opposite move. Nobody waits.

    Args:
        topology: who may pair with whom: bipartite-exponential or bipartite-linear.
    """

    name = "adpsgd"
    _policy = FREE_RUNNING
    topology: str = "bipartite-exponential"

    def __post_init__(self) -> None:
        if not find_topology(self.topology).bipartite:
            bipartite = " or ".join(name for name, kind in TOPOLOGIES.items() if kind.bipartite)
            raise UsageError(
                f"adpsgd needs bipartite rounds, not {self.topology}. Use {bipartite}."
            )

    def _start(self, replica: Replica, group: Group) -> Mixer:
        return ADPSGDMixer(replica.weights, group, TOPOLOGIES[self.topology])


class _Pair:
    """A message is a fragment and its index. Each is averaged by itself, as soon as it is here."""

    def __init__(self, weights: Weights, opening: Opening, is_active: bool) -> None:
        self.mailbox, self.is_active, self.has_asked = Mailbox(opening.link), is_active, False
        self._weights, self._link = weights, opening.link

    def ask(self) -> None:
        self.has_asked = True
        for index, fragment in enumerate(self._weights.fragments):
            self._link.send(Message.of_vector(self._weights.read(fragment), index))

    def answer(self) -> None:
        while (request := self.mailbox.take()) is not None:
            fragment = self._weights.fragments[int(request.number)]
            ours = self._weights.read(fragment)
            their_move = ours.sub_(request.vector(ours.dtype).to(ours.device)).div_(2)
            their_move.nan_to_num_(0, 0, 0)  # a worker on a GPU learns late that it has diverged
            self._link.send(Message.of_vector(their_move, request.number))
            self._weights.add(fragment, their_move.neg_())

    def land_matched(self) -> None:
        weights = self._weights
        while self.has_asked and (reply := self.mailbox.take()) is not None:
            weights.add(weights.fragments[int(reply.number)], reply.vector(weights.dtype))
            self.has_asked = reply.number < len(weights.fragments) - 1

    def settle(self) -> None:
        self.land_matched()
        self.has_asked = False
        while self.mailbox.take() is not None:
            pass  # unanswered, so it has moved nobody


class ADPSGDMixer(Mixer):
    def __init__(self, weights: Weights, network: Network, topology: Topology) -> None:
        super().__init__(weights)
        self._network, self._topology, self._turn = network, topology, 0
        self._neighbourhood = self._link_up()

    def restart(self, weights: Weights) -> None:
        self._neighbourhood.close()
        self.weights = weights
        self._neighbourhood = self._link_up()

    def step(self) -> None:
        self._neighbourhood.follow()
        self.idle(0)

    def idle(self, rounds: int) -> None:
        self._neighbourhood.land_matched()
        pairs = self._neighbourhood.edges()
        for pair in pairs:
            if not pair.is_active:
                pair.answer()
        if pairs and pairs[0].is_active and not any(pair.has_asked for pair in pairs):
            pairs[self._turn % len(pairs)].ask()
            self._turn += 1

    def settle(self, steps: list[int]) -> None:
        self._neighbourhood.settle()

    def _link_up(self) -> Neighbourhood[bool, _Pair]:
        open_pair, name = functools.partial(_Pair, self.weights), self.weights.label
        return Neighbourhood(self._network, self._plan, open_pair, name, founding=False)

    def _plan(self, view: MemberView) -> dict[int, bool]:
        place = view.workers.index(self._network.id)
        places = self._topology.neighbours(place, len(view.workers))
        return {view.workers[other]: place % 2 == 0 for other in places}
