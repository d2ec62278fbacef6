"""Bugs to plant in the shipped code, each of which the simulation must catch."""

from unittest import mock

from looseknit.cluster.control.quorum import Electorate
from looseknit.cluster.transport.channel import Channel
from looseknit.strategies.neighbourhood import Neighbourhood


def _close_at_once(neighbourhood: Neighbourhood) -> None:
    for edge in neighbourhood._closing:
        edge.mailbox.link.close()
    neighbourhood._closing = []


BUGS = {
    "no-replay": lambda: mock.patch.object(Channel, "replay", lambda _: None),
    "half-is-a-quorum": lambda: mock.patch.object(Electorate, "is_tied", lambda *_: False),
    "half-done-swaps": lambda: mock.patch.object(Neighbourhood, "_forget_closed", _close_at_once),
}
