"""Timing one link, with the messages that training uses."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from looseknit.cluster.transport.link import Link
from looseknit.cluster.transport.message import Message
from looseknit.doctor.findings import mbit_s

Receive = Callable[[], Message]

_PIECE = 1 << 18
_PINGS = 9
_LEAST_SECONDS, _MOST_BYTES = 0.2, 64 << 20
_FIRST_BURST = 1 << 15
_MORE, _REPLY, _DONE = 0.0, 1.0, 2.0


class Speed(NamedTuple):
    round_trip_ms: float
    mbit_s: float


def measure(link: Link, receive: Receive) -> Speed:
    """While the other end runs `echo`. Bursts double until one takes long enough to time."""
    trip = statistics.median(_burst(link, 1, receive) for _ in range(_PINGS))
    size = _FIRST_BURST
    while (seconds := _burst(link, size, receive)) < max(_LEAST_SECONDS, 10 * trip):
        if size >= _MOST_BYTES:
            break
        size *= 2
    link.send(Message.blank(0, _DONE))
    return Speed(round(1000 * trip, 2), round(mbit_s(size, seconds, trip), 1))


def echo(link: Link, receive: Receive) -> None:
    while (kind := receive().number) != _DONE:
        if kind == _REPLY:
            link.send(Message.blank(0))


def _burst(link: Link, size: int, receive: Receive) -> float:
    piece = Message.blank(min(size, _PIECE), _MORE)
    piece.body[:] = 0  # or old memory would leave the machine
    began = time.perf_counter()
    for _ in range(size // len(piece.body)):
        link.send(piece)
    link.send(Message.blank(0, _REPLY))
    receive()
    return time.perf_counter() - began
