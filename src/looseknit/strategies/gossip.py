"""The default strategy: compressed averaging on every link at once, which never waits."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from looseknit.cluster.cluster import Cluster
from looseknit.cluster.link import Network
from looseknit.cluster.message import Message
from looseknit.replica import Replica, Weights
from looseknit.strategies import codec
from looseknit.strategies.adaptive_rate import matching_allreduce
from looseknit.strategies.base import Mixer, Strategy
from looseknit.strategies.codec.layout import largest_bytes
from looseknit.strategies.mailbox import Mailbox, flush, patience
from looseknit.strategies.neighbourhood import Neighbourhood, Opening

_FEWEST_BITS, _MOST_BITS = 0.125, 1.125
_SMALL_MESSAGE = 16_384  # bytes; a smaller one would arrive no sooner
_PART_OF_A_STEP = 0.25
_CATCHING_UP = 16  # swaps in which a newcomer follows a neighbour without moving it


@dataclass(frozen=True, kw_only=True)
class Gossip(Strategy):
    """Both ends of a link keep the same reference r, and swap q = compress(x - r). Then each does

        x += (their q - our q) / (links + 1)
        r += (their q + our q) / 2

    The two moves of x are opposite, so the workers' mean is untouched, and what compression left
    out is still in x - r for next time. Each link runs at its own pace, with messages sized to
    cross it in a fraction of a step.
    """

    name = "gossip"
    _free_running = True
    match_adam: bool = True
    """Lengthen the steps of Adam and its kin to what they would be under all-reduce."""

    def _start(self, replica: Replica, cluster: Cluster) -> Mixer:
        return GossipMixer(replica.weights, cluster)

    def _adjust(
        self, optimizer: Optimizer, workers: Callable[[], int]
    ) -> AbstractContextManager[None]:
        return matching_allreduce(optimizer, workers) if self.match_adam else nullcontext()


def neighbours(rank: int, size: int) -> list[int]:
    """Those at distances 1, 4, 16, ... either way: about log2(size), and as many for everyone."""
    distances = [4**i for i in range(size.bit_length()) if 4**i < size]
    return sorted({(rank + sign * distance) % size for distance in distances for sign in (1, -1)})


def message_budget(length: int, bytes_a_second: float, step_seconds: float) -> int:
    fewest, most = length * _FEWEST_BITS / 8, length * _MOST_BITS / 8
    fitting = bytes_a_second * step_seconds * _PART_OF_A_STEP
    return int(max(min(fitting, most), fewest, _SMALL_MESSAGE))


def _plan(place: int, size: int) -> dict[int, float]:
    """Each neighbour's share."""
    places = neighbours(place, size)
    return dict.fromkeys(places, 1 / (len(places) + 1))


@dataclass
class _Edge:
    mailbox: Mailbox
    reference: Tensor
    share: float
    missing: int = 0
    """How many numbers at the end of the reference are still on their way from the other end."""
    unmoved: int = 0
    """For how many more swaps this end stays where it is."""
    offer: Message | None = None
    """Our half of the swap under way. Until theirs comes it has changed nothing."""
    departure_rate: float = 0.0
    """How fast our messages come in, as the other end last reported."""

    def send_reference(self, capacity: int) -> None:
        """Any vector near both ends' weights will do, so half the bits are enough."""
        for piece in self.reference.split(capacity // 2):
            rounded = piece.bfloat16()
            self.mailbox.link.send(Message.of_vector(rounded))
            piece.copy_(rounded)

    def is_ready(self) -> bool:
        while self.missing and (message := self.mailbox.take()) is not None:
            piece = message.vector(torch.bfloat16)
            self.reference[-self.missing :][: len(piece)].copy_(piece)
            self.missing -= len(piece)
        return not self.missing


class GossipMixer(Mixer):
    """It has no state to save: x holds all that is owed, and new references can be agreed."""

    def __init__(
        self, weights: Weights, network: Network, clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__(weights)
        self._x, self._all = weights.flat(), slice(0, weights.count)
        length = len(self._x)
        self._capacity = largest_bytes(length, message_budget(length, float("inf"), 1))
        self._network = network
        self._neighbourhood = Neighbourhood(network, _plan, self._capacity, self._open)
        self._clock, self._stepped_at, self._step_seconds = clock, clock(), 0.0

    def step(self) -> None:
        now = self._clock()
        seconds, self._stepped_at = now - self._stepped_at, now
        # Slow to rise, so that a pause to evaluate does not pass for a long step.
        self._step_seconds = min(seconds, 1.2 * self._step_seconds or seconds)
        self._neighbourhood.follow()
        self._exchange(begin=True)

    def idle(self, rounds: int) -> None:
        self._exchange(begin=False)

    def settle(self, steps: list[int]) -> None:
        self._neighbourhood.follow(self._network.version)
        edges = self._neighbourhood.edges()
        flush([edge.mailbox for edge in edges], patience(self._network, self._capacity))
        x = self.weights.read(self._all, out=self._x)
        for edge in edges:
            # Where both ends made an offer, both land it. One without a match is withdrawn.
            while edge.is_ready() and (theirs := edge.mailbox.take()) is not None:
                if edge.offer is not None:
                    self._land(x, edge, theirs)
            edge.offer = None
        self.weights.write(self._all, x)

    def _open(self, opening: Opening, share: float) -> _Edge:
        edge = _Edge(Mailbox(opening.link), self.weights.flat(), share)
        if opening.founding:
            return edge
        if opening.senior:
            edge.send_reference(self._capacity)
            edge.unmoved = _CATCHING_UP if opening.with_newcomer else 0
        else:
            edge.missing = len(edge.reference)
        return edge

    def _exchange(self, begin: bool) -> None:
        edges = [edge for edge in self._neighbourhood.edges() if edge.is_ready()]
        if not any(e.mailbox.has_mail() or (begin and e.offer is None) for e in edges):
            return
        x = self.weights.read(self._all, out=self._x)
        for edge in edges:
            if edge.offer is not None and (theirs := edge.mailbox.take()) is not None:
                self._land(x, edge, theirs)
        # Answers first: they land at once, so the offers that follow carry their news onward.
        for edge in sorted(edges, key=lambda edge: not edge.mailbox.has_mail()):
            if edge.offer is None and (begin or edge.mailbox.has_mail()):
                self._offer(x, edge)
                if (theirs := edge.mailbox.take()) is not None:
                    self._land(x, edge, theirs)
        self.weights.write(self._all, x)

    def _offer(self, x: Tensor, edge: _Edge) -> None:
        link = edge.mailbox.link
        budget = message_budget(len(x), edge.departure_rate, self._step_seconds)
        edge.offer = codec.encode(x, edge.reference, budget, number=link.arrival_rate)
        link.send(edge.offer)

    def _land(self, x: Tensor, edge: _Edge, theirs: Message) -> None:
        assert edge.offer is not None
        codec.mix(x, edge.reference, edge.offer, theirs, 0.0 if edge.unmoved else edge.share)
        edge.offer, edge.departure_rate = None, theirs.number
        edge.unmoved = max(edge.unmoved - 1, 0)
