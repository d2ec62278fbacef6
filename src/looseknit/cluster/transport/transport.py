"""All that the workers need of a network."""

from collections.abc import Sequence
from typing import Protocol

Pieces = Sequence[bytes | memoryview]
"""Of one packet. They are joined only once, as it leaves."""


class MalformedError(ValueError):
    """What came is not a packet, or a message, of ours."""


class Receiver(Protocol):
    def on_packet(self, sender: str, packet: memoryview) -> None:
        """The memory is used again once this returns. It may raise `MalformedError`."""

    def on_reset(self, address: str) -> None:
        """A connection broke, so packets may be lost. That says nothing of the other end."""

    def on_end(self, address: str) -> None:
        """That process has ended for certain."""


class Transport(Protocol):
    """Packets between processes: whole and mostly in order, but any may be lost.

    It runs on the agent's thread, and never waits.
    """

    address: str
    """Of this process. No other ever has it."""
    may_relay: bool
    """Whether one worker may carry packets between two others."""

    @property
    def is_online(self) -> bool:
        """False while it knows that it can reach no other host."""

    @property
    def refusal(self) -> str:
        """Why this process is shut out for good, if it is."""

    def start(self, receiver: Receiver) -> None: ...

    def send(self, address: str, packet: Pieces) -> None:
        """The pieces are not kept."""

    def reconnect(self, address: str) -> None:
        """Nothing has come back for a while, so a new connection may do better."""

    def close(self) -> None: ...
