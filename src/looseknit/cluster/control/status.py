"""What each worker tells the leader in its heartbeats, and the leader tells them all."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass
class Status:
    work: int = 0
    """Rises with every sign that the loop is running."""
    waiting: bool = False
    """For other workers, so it wants their news at once."""
    awaits: Sequence[int] = ()
    """Those whom it has run out of patience with."""
    steps: int = 0
    rounds: int = 0
    progress: float = 0.0
    """In epochs, or 0 until its loop over them has begun."""
    epochs: int = 0
    """How many have had their data shared out."""
    ticket: Sequence[int] = ()
    """The epoch and the number of the last batch that it claimed."""
    norm: float = 0.0
    """The usual one of its weights."""
    barrier: int = 0
    """The last that it came to."""
    call: Sequence[int] = ()
    """The barrier that its loop has asked for, and where in the loop."""
    ready: bool = False
    """Of a candidate: it waits for a member's state."""
    place: Sequence[int] = ()
    saves: int = 0
    """How many `Save` events it has served."""
    saved: Sequence[int] = ()
    """The last checkpoint that it wrote."""

    def encode(self) -> dict[str, Any]:
        """In brief, as every status reaches every worker through the leader's link."""
        return {name: value for name, value in vars(self).items() if value}
