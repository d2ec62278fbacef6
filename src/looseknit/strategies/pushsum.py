"""Lock-step gossip: SGP, Overlap SGP and D-PSGD are one recurrence with different matrices."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from looseknit.cluster.collectives import Read
from looseknit.cluster.group import Group
from looseknit.cluster.transport.link import Link, Network
from looseknit.cluster.transport.message import Message
from looseknit.errors import UsageError
from looseknit.replica import Replica, Weights
from looseknit.replica.fragments import fragments_of
from looseknit.strategies.base import Mixer, Strategy, require_at_least
from looseknit.strategies.peers import Peers, parse_peers
from looseknit.strategies.policies import LOCK_STEP
from looseknit.strategies.topologies import TOPOLOGIES, Graph, Topology, find_topology

_WINDOW = 4
"""How many fragments sending is ahead of receiving, where a message is due in its own round."""

Shares = Callable[[Graph, int, int], float]
"""The part of its (x, w) that a sender gives to one receiver."""


def equal_shares(graph: Graph, sender: int, receiver: int) -> float:
    return 1 / (1 + len(graph[sender]))


def metropolis_shares(graph: Graph, sender: int, receiver: int) -> float:
    """Doubly stochastic on any symmetric graph, whatever the degrees."""
    return 1 / (1 + max(len(graph[sender]), len(graph[receiver])))


@dataclass(frozen=True, kw_only=True)
class SGP(Strategy):
    """Stochastic gradient push (Assran et al., 2019): after each step, mix with a few peers.

    A worker holds weights x and a number w, and its model is z = x / w. It takes the gradient at
    z, steps x, splits (x, w) equally between itself and this round's out-peers, and adds what
    arrives.

    Args:
        topology: who sends to whom: n-peer-exponential, directed-exponential,
            bipartite-exponential, directed-linear, bipartite-linear or ring.
        peers: how many each worker sends to in a step. "0:1,30:2" is one from epoch 0, and two
            from epoch 30.
    """

    name = "sgp"
    _policy = LOCK_STEP
    topology: str = "n-peer-exponential"
    peers: Peers = 1

    def __post_init__(self) -> None:
        find_topology(self.topology)
        object.__setattr__(self, "peers", parse_peers(self.peers))

    def _start(self, replica: Replica, group: Group) -> Mixer:
        return _mixer(self, replica.weights, group, delay=0, shares=equal_shares)


@dataclass(frozen=True, kw_only=True)
class OSGP(SGP):
    """Overlap SGP: as `SGP`, but workers compute while their messages travel.

    Args:
        topology: as for `SGP`.
        peers: as for `SGP`.
        tau: a message is added exactly so many steps after it was sent.
    """

    name = "osgp"
    tau: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(0, tau=self.tau)

    def _start(self, replica: Replica, group: Group) -> Mixer:
        return _mixer(self, replica.weights, group, delay=self.tau, shares=equal_shares)


@dataclass(frozen=True, kw_only=True)
class DPSGD(SGP):
    """Decentralized parallel SGD (Lian et al., 2017): after each step, average with neighbours.

    The workers' weights x become W (x - step), where W is doubly stochastic.

    Args:
        topology: as for `SGP`, but not n-peer-exponential, whose links go one way.
        peers: as for `SGP`, and even.
    """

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

    def _start(self, replica: Replica, group: Group) -> Mixer:
        return _mixer(self, replica.weights, group, delay=0, shares=metropolis_shares)


@dataclass
class _Incoming:
    """A sender's share of its (x, w). It stays on the link unless it is needed before it is due."""

    due: int
    link: Link
    x: Tensor | None = None
    w: float = 0.0

    def read(self, fragment: slice, like: Tensor) -> Tensor:
        """Ask for every fragment, in order."""
        if self.x is not None:
            return self.x[fragment].to(like.device)
        message = self.link.receive()
        self.w = message.number
        return message.vector(like.dtype).to(like.device)


class PushSum:
    """The recurrence. Over all workers and messages in flight, the sums of x and w never change."""

    def __init__(
        self,
        x: Tensor,
        network: Network,
        topology: Topology,
        delay: int = 0,
        shares: Shares = equal_shares,
        workers: Sequence[int] | None = None,
    ) -> None:
        """`workers` are the nodes of its graphs. Default: all the founders."""
        self.rounds, self._workers = 0, workers or range(network.founders)
        self._network, self._topology, self._delay, self._shares = network, topology, delay, shares
        self.restart(x)

    def restart(self, x: Tensor) -> None:
        """Whatever is in flight must have been read."""
        self.x, self.w = x, 1.0
        self._fragments = fragments_of(len(x)) or [slice(0, 0)]  # w travels with them
        self._incoming: deque[_Incoming] = deque()
        self._unsent: Iterator[slice] = iter(())
        self._outgoing: dict[int, float] = {}
        """This round's share for each out-peer."""

    def push(self, peers: int) -> None:
        """Begin a round. Never waits."""
        workers, node = self._workers, self._workers.index(self._network.id)
        graph = self._topology.graph(len(workers), self.rounds, peers)
        self.rounds += 1
        self._outgoing = {workers[peer]: self._shares(graph, node, peer) for peer in graph[node]}
        self._unsent = iter(self._fragments)
        self._send(len(self._fragments) if self._delay else _WINDOW)
        senders = (workers[sender] for sender, receivers in enumerate(graph) if node in receivers)
        self._incoming.extend(
            _Incoming(self.rounds + self._delay, self._network.link(s)) for s in senders
        )

    def pull(self) -> None:
        """End the round: send the rest, wait for the messages that are due, and add them."""
        due = []
        while self._incoming and self._incoming[0].due <= self.rounds:
            due.append(self._incoming.popleft())
        for fragment in self._fragments:
            for message in due:
                self.x[fragment].add_(message.read(fragment, like=self.x))
            self._send(1)
        self.w *= self._kept()
        for message in due:
            self.w += message.w

    def in_flight(self) -> list[tuple[Tensor, float]]:
        """The (x, w) that are on their way here. They stay due when they were."""
        arrived = []
        for message in self._incoming:
            if message.x is None:
                x = torch.empty_like(self.x, device="cpu")
                for fragment in self._fragments:
                    x[fragment] = message.read(fragment, like=x)
                message.x = x
            arrived.append((message.x, message.w))
        return arrived

    def state_dict(self) -> dict[str, Any]:
        in_flight = [
            (message.due, message.link.peer, x, w)
            for message, (x, w) in zip(self._incoming, self.in_flight(), strict=True)
        ]
        return {"x": self.x, "w": self.w, "rounds": self.rounds, "in_flight": in_flight}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.x.copy_(state["x"])
        self.w, self.rounds = state["w"], state["rounds"]
        for due, sender, x, w in state["in_flight"]:
            self._incoming.append(_Incoming(due, self._network.link(sender), x, w))

    def _send(self, count: int) -> None:
        """Split the next few fragments of x between this worker and its out-peers."""
        for fragment in itertools.islice(self._unsent, count):
            x = self.x[fragment]
            messages = {share: self._message(x, share) for share in set(self._outgoing.values())}
            for peer, share in self._outgoing.items():
                self._network.link(peer).send(messages[share])
            x *= self._kept()

    def _kept(self) -> float:
        return 1 - sum(self._outgoing.values())

    def _message(self, x: Tensor, share: float) -> Message:
        message = Message.of_vector(x, number=share * self.w)
        message.vector(x.dtype).mul_(share)
        return message


class PushSumMixer(Mixer):
    def __init__(
        self,
        weights: Weights,
        state: PushSum,
        schedule: dict[int, int],
        group: Group,
    ) -> None:
        super().__init__(weights)
        self._state, self._schedule, self._group = state, schedule, group
        self._peers = self._scheduled = schedule[0]
        self._needs_epochs = len(schedule) > 1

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
        state, weights = self._state, self.weights
        for fragment in weights.fragments:
            self._stepped_x(fragment, out=state.x[fragment])
        self.rounds += 1
        self._group.report_rounds(self.rounds)
        with self._group.working():
            state.push(self._peers)
            state.pull()
        for fragment in weights.fragments:
            weights.write(fragment, state.x[fragment] / state.w)

    def idle(self, rounds: int) -> None:
        while self.rounds < rounds:
            self.step()

    def contribution(self) -> tuple[Read, float]:
        in_flight = self._state.in_flight()

        def read(span: slice) -> Tensor:
            x = self._stepped_x(span)
            for incoming, _ in in_flight:
                x += incoming[span].to(x.device)
            return x

        return read, self._state.w + sum(w for _, w in in_flight)

    def restart(self, weights: Weights) -> None:
        self.weights = weights
        self._state.restart(weights.flat())

    def state_dict(self) -> dict[str, Any]:
        with self._group.working():
            return self._state.state_dict() | {"peers": self._peers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state.load_state_dict(state)
        self.rounds, self._peers = state["rounds"], state["peers"]

    def _stepped_x(self, span: slice, out: Tensor | None = None) -> Tensor:
        """x + (z - x / w): the optimizer moved z, but left there its step would be scaled by w."""
        z, state = self.weights.read(span), self._state
        return torch.add(z, state.x[span], alpha=1 - 1 / state.w, out=z if out is None else out)


def _mixer(settings: SGP, weights: Weights, group: Group, delay: int, shares: Shares) -> Mixer:
    topology, workers = TOPOLOGIES[settings.topology], group.views[0].workers
    state = PushSum(weights.flat(), group, topology, delay, shares, workers)
    return PushSumMixer(weights, state, parse_peers(settings.peers), group)
