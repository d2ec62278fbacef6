"""An optimizer as gossip adjusts it, with no other worker there."""

from contextlib import contextmanager

from torch import nn

from looseknit.replica import Replica
from looseknit.strategies.gossip.adjusting import matching_allreduce


@contextmanager
def adjusted(optimizer, workers):
    replica = Replica(nn.Module(), optimizer)
    with matching_allreduce(replica, lambda: workers):
        yield replica
