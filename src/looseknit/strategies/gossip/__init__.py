"""The default strategy: compressed averaging on every link at once, which never waits."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from looseknit.cluster.group import Group
from looseknit.replica import Replica
from looseknit.strategies.base import Mixer, Strategy
from looseknit.strategies.gossip.adjusting import matching_allreduce
from looseknit.strategies.gossip.mixer import GossipMixer
from looseknit.strategies.policies import FREE_RUNNING


@dataclass(frozen=True, kw_only=True)
class Gossip(Strategy):
    """The default: workers average with a few neighbours in small messages, and never wait.

    A worker has weights x. Both ends of a link keep the same reference r, and swap
    q = compress(x - r). Then each does

        x += (their q - our q) / (links + 1)
        r += (their q + our q) / 2

    The two moves of x are opposite, so the workers' mean is untouched, and what compression left
    out is still in x - r for next time. Each link runs at its own pace, with as many bits as it
    can sustain.

    Args:
        match_adam: adjust the steps of Adam and its kin, so that they go as under all-reduce.
    """

    name = "gossip"
    _policy = FREE_RUNNING
    match_adam: bool = True

    def _start(self, replica: Replica, group: Group) -> Mixer:
        return GossipMixer(replica.weights, group, replica.pending_moves, group.runtime)

    def _adjust(self, replica: Replica, workers: Callable[[], int]) -> AbstractContextManager[None]:
        return matching_allreduce(replica, workers) if self.match_adam else nullcontext()
