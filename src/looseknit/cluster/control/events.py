"""What the membership log is made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

FINISHED, STOPPED = "finished", "stopped with the job"
DIED, CUT_OFF = "died", "was cut off from the job"
CRASHED = "left with"
"""Followed by an exception of the worker's own."""
WENT_WITH = "went with its replica's worker"
"""Followed by a rank."""


@dataclass(frozen=True)
class Join:
    """A process becomes a candidate, under a new id. It gives up any place that it has."""

    address: str
    rank: int
    replaces: int
    """Its last id in this log, or -1. So a request that is repeated counts once."""
    reason: str
    electorates: Sequence[Any] = ()
    """Those of another side's log, if that is where it comes from."""


@dataclass(frozen=True)
class Admit:
    """A member hands its state to a candidate, which is then due at that member's next barrier.

    Both are the first of their replicas, whose other workers do the same in pairs.
    """

    by: int
    worker: int
    barriers: int
    """How many the member has passed."""


@dataclass(frozen=True)
class Lose:
    worker: int
    reason: str
    abstains: bool = False
    """It is known to be on no other side."""


@dataclass(frozen=True)
class Save:
    """Everyone is to write a checkpoint and, if there is a `signal`, to stop."""

    number: int
    """From 1. Of two that ask for the same, one is enough."""
    signal: int = 0


@dataclass(frozen=True)
class Elect:
    """Those present are to be the voters."""


@dataclass(frozen=True)
class Confirm:
    """All of them have heard so."""


Event = Join | Admit | Lose | Save | Elect | Confirm
_KINDS = {kind.__name__: kind for kind in get_args(Event)}


def encode_event(event: Event) -> list[Any]:
    return [type(event).__name__, vars(event)]


def decode_event(plain: Sequence[Any]) -> Event:
    event: Event = _KINDS[plain[0]](**plain[1])
    return event
