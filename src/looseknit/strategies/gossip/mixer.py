"""One worker's side of gossip: a link to each neighbour, served after every step."""

import functools
import time

import torch

from looseknit.cluster.control.membership import MemberView
from looseknit.cluster.runtime import Clock
from looseknit.cluster.transport.link import Network
from looseknit.replica import Weights
from looseknit.strategies.base import Mixer
from looseknit.strategies.gossip.edge import Edge
from looseknit.strategies.gossip.graph import neighbours
from looseknit.strategies.gossip.pacing import Timer
from looseknit.strategies.gossip.stacks import divide
from looseknit.strategies.gossip.workspace import Pending, Workspace
from looseknit.strategies.neighbourhood import Neighbourhood


class GossipMixer(Mixer):
    """It has no state to save: x holds all that is owed, and new references can be agreed."""

    def __init__(
        self,
        weights: Weights,
        network: Network,
        pending: Pending = dict,
        clock: Clock = time,
    ) -> None:
        super().__init__(weights)
        self._network, self._clock, self._timer = network, clock, Timer(clock.monotonic())
        self._pending = pending
        self._neighbourhood = self._link_up(founding=network.id < network.founders)

    def restart(self, weights: Weights) -> None:
        self._neighbourhood.close()
        self.weights = weights
        self._neighbourhood = self._link_up(founding=True)

    def _link_up(self, founding: bool) -> Neighbourhood[None, Edge]:
        weights, network, pending = self.weights, self._network, self._pending
        parts = divide([tensor.shape for tensor in weights.tensors()])
        # Made with the first link, so that a worker that is alone pays nothing.
        workspace = functools.cache(lambda: Workspace(weights, parts, pending, seed=network.id))
        return Neighbourhood(
            network,
            self._plan,
            lambda opening, _: Edge(opening, workspace(), self._timer),
            name=weights.label,
            founding=founding,
        )

    def step(self) -> None:
        # Not by the wall: a send wakes other threads, and their time would pass for coding.
        began = self._clock.thread_time()
        self._neighbourhood.follow()
        self._exchange(begin=True)
        self._timer.record(self._clock.monotonic(), self._clock.thread_time() - began)
        bits = [edge.allowance.bits for edge in self._neighbourhood.edges()]
        if bits and (pause := self._timer.pause(max(bits))):
            self._clock.sleep(pause)

    def idle(self, rounds: int) -> None:
        self._exchange(begin=False)

    @torch.inference_mode(False)  # a link may open here, and its reference is changed in training
    def settle(self, steps: list[int]) -> None:
        with self._in_full_precision():
            self._neighbourhood.settle()

    def _plan(self, view: MemberView) -> dict[int, None]:
        so_far = (earlier for earlier in self._network.views if earlier.version <= view.version)
        most = max(len(earlier.workers) for earlier in so_far)
        return dict.fromkeys(neighbours(self._network.id, view.workers, most))

    def _exchange(self, begin: bool) -> None:
        edges = self._neighbourhood.edges()
        if not edges or self._pending() is None:
            return
        share = 1 / (len(edges) + 1)
        with self._in_full_precision():
            self._neighbourhood.land_matched()
            # Answers land at once, so the offers that follow carry their news onward.
            for edge in edges:
                edge.answer(share)
            for edge in edges if begin else ():
                edge.begin(share)

    def _in_full_precision(self) -> torch.autocast:
        return torch.autocast(self.weights.device.type, enabled=False)
