"""Lock-step gossip: SGP, Overlap SGP and D-PSGD are one recurrence with different matrices."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from looseknit.cluster.cluster import Cluster
from looseknit.cluster.link import Link, Network
from looseknit.cluster.message import Message
from looseknit.errors import UsageError
from looseknit.strategies.base import Mixer, Strategy, require_at_least
from looseknit.strategies.peers import Peers, parse_peers
from looseknit.strategies.topologies import TOPOLOGIES, Graph, Topology, find_topology
from looseknit.strategies.weights import Weights

Shares = Callable[[Graph, int, int], float]
"""The part of its (x, w) that a sender gives to one receiver."""


def equal_shares(graph: Graph, sender: int, receiver: int) -> float:
    return 1 / (1 + len(graph[sender]))


def metropolis_shares(graph: Graph, sender: int, receiver: int) -> float:
    """Doubly stochastic on any symmetric graph, whatever the degrees."""
    return 1 / (1 + max(len(graph[sender]), len(graph[receiver])))


@dataclass(frozen=True, kw_only=True)
class SGP(Strategy):
    """Stochastic gradient push (Assran et al., 2019).

    A worker holds x and w, and its model is z = x / w. It takes the gradient at z, steps x, splits
    (x, w) equally between itself and this round's out-peers, and adds what arrives.
    """

    name = "sgp"
    _lock_step = True
    topology: str = "n-peer-exponential"
    peers: Peers = 1

    def __post_init__(self) -> None:
        find_topology(self.topology)
        object.__setattr__(self, "peers", parse_peers(self.peers))

    def _start(self, weights: Weights, cluster: Cluster) -> Mixer:
        return _mixer(self, weights, cluster, delay=0, shares=equal_shares)


@dataclass(frozen=True, kw_only=True)
class OSGP(SGP):
    """Overlap SGP: a message is added exactly `tau` steps after it was sent."""

    name = "osgp"
    tau: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(0, tau=self.tau)

    def _start(self, weights: Weights, cluster: Cluster) -> Mixer:
        return _mixer(self, weights, cluster, delay=self.tau, shares=equal_shares)


@dataclass(frozen=True, kw_only=True)
class DPSGD(SGP):
    """Decentralized parallel SGD (Lian et al., 2017): x <- W (x - step), W doubly stochastic."""

    name = "dpsgd"
    topology: str = "ring"
    peers: Peers = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        odd = any(count % 2 for count in parse_peers(self.peers).values())
        if odd or not TOPOLOGIES[self.topology].two_way:
            two_way = ", ".join(name for name, kind in TOPOLOGIES.items() if kind.two_way)
            raise UsageError(
                "dpsgd needs symmetric rounds: an even number of peers, and one of the topologies "
                f"{two_way}. For directed rounds use sgp."
            )

    def _start(self, weights: Weights, cluster: Cluster) -> Mixer:
        return _mixer(self, weights, cluster, delay=0, shares=metropolis_shares)


class _Expected(NamedTuple):
    due: int
    link: Link


class PushSum:
    """The recurrence. Over all workers and messages in flight, the sums of x and w never change."""

    def __init__(
        self,
        x: Tensor,
        network: Network,
        topology: Topology,
        delay: int = 0,
        shares: Shares = equal_shares,
    ) -> None:
        self.x, self.w, self.rounds = x, 1.0, 0
        self._network, self._topology, self._delay, self._shares = network, topology, delay, shares
        self._expected: deque[_Expected] = deque()
        self._arrived: deque[Message] = deque()  # for the first of those expected

    def connect(self, peers: int) -> None:
        """Call it straight after a meeting: a link's two ends must ask for it at about one time."""
        for peer in self._topology.neighbours(self._network.id, self._network.size, peers):
            self._link(peer)

    def push(self, peers: int) -> None:
        """Begin a round. Never waits."""
        rank = self._network.id
        graph = self._topology.graph(self._network.size, self.rounds, peers)
        self.rounds += 1
        shares = {peer: self._shares(graph, rank, peer) for peer in graph[rank]}
        messages = {share: self._message(share) for share in set(shares.values())}
        for peer, share in shares.items():
            self._link(peer).send(messages[share])
        kept = 1 - sum(shares.values())
        self.x *= kept
        self.w *= kept
        senders = (sender for sender, receivers in enumerate(graph) if rank in receivers)
        self._expected.extend(_Expected(self.rounds + self._delay, self._link(s)) for s in senders)

    def pull(self) -> None:
        """End the round: wait for the messages that are due, and add them."""
        while self._expected and self._expected[0].due <= self.rounds:
            link = self._expected.popleft().link
            message = self._arrived.popleft() if self._arrived else link.receive()
            self.x += message.vector(self.x.dtype).to(self.x.device)
            self.w += message.number

    def with_incoming(self, x: Tensor) -> tuple[Tensor, float]:
        """Add to `x` and to our w what is on its way here. The messages stay due when they were."""
        for message in self._incoming():
            x += message.vector(x.dtype).to(x.device)
        return x, self.w + sum(message.number for message in self._arrived)

    def state_dict(self) -> dict[str, Any]:
        in_flight = [
            (expected.due, expected.link.peer, message.vector(self.x.dtype), message.number)
            for expected, message in zip(self._expected, self._incoming(), strict=True)
        ]
        return {"x": self.x, "w": self.w, "rounds": self.rounds, "in_flight": in_flight}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.x.copy_(state["x"])
        self.w, self.rounds = state["w"], state["rounds"]
        for due, sender, x, w in state["in_flight"]:
            self._expected.append(_Expected(due, self._link(sender)))
            self._arrived.append(Message.of_vector(x, w))

    def _incoming(self) -> deque[Message]:
        awaited = list(self._expected)[len(self._arrived) :]
        self._arrived.extend(expected.link.receive() for expected in awaited)
        return self._arrived

    def _message(self, share: float) -> Message:
        message = Message.of_vector(self.x, number=share * self.w)
        message.vector(self.x.dtype).mul_(share)
        return message

    def _link(self, peer: int) -> Link:
        return self._network.link(peer, self.x.nbytes)


class PushSumMixer(Mixer):
    def __init__(
        self,
        weights: Weights,
        state: PushSum,
        schedule: dict[int, int],
        report_rounds: Callable[[int], None],
    ) -> None:
        super().__init__(weights)
        self._state, self._schedule, self._report_rounds = state, schedule, report_rounds
        self._peers = self._scheduled = schedule[0]
        self._needs_epochs = len(schedule) > 1
        for peers in schedule.values():
            state.connect(peers)

    def begin_epoch(self, epoch: int) -> int | None:
        self._needs_epochs = False
        # A request, because all must change their graph in the same round.
        peers = self._schedule[max(start for start in self._schedule if start <= epoch)]
        changed, self._scheduled = peers != self._scheduled, peers
        return peers if changed and peers != self._peers else None

    def answer(self, request: int) -> None:
        self._peers = request

    def step(self) -> None:
        if self._needs_epochs:
            raise UsageError("A schedule of peers follows epochs. Loop over job.epochs(n).")
        state = self._state
        self._stepped_x(out=state.x)
        self.rounds += 1
        self._report_rounds(self.rounds)
        state.push(self._peers)
        state.pull()
        self.weights.write(torch.div(state.x, state.w, out=self.weights.scratch))

    def idle(self, rounds: int) -> None:
        while self.rounds < rounds:
            self.step()

    def contribution(self) -> tuple[Tensor, float]:
        return self._state.with_incoming(self._stepped_x(out=self.weights.scratch))

    def state_dict(self) -> dict[str, Any]:
        return self._state.state_dict() | {"peers": self._peers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state.load_state_dict(state)
        self.rounds, self._peers = state["rounds"], state["peers"]

    def _stepped_x(self, out: Tensor) -> Tensor:
        """x + (z - x / w): the optimizer moved z, but left there its step would be scaled by w."""
        return torch.add(self.weights.read(), self._state.x, alpha=1 - 1 / self._state.w, out=out)


def _mixer(settings: SGP, weights: Weights, cluster: Cluster, delay: int, shares: Shares) -> Mixer:
    state = PushSum(weights.read().clone(), cluster, TOPOLOGIES[settings.topology], delay, shares)
    return PushSumMixer(weights, state, parse_peers(settings.peers), cluster.roster.report_rounds)
