"""What a job shows of itself at its coordinator, every few seconds. Imports no torch."""

import json
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from looseknit.cluster.control.coordinator import Coordinator

PULSE_KEY = "pulse"
PULSE_SECONDS = 2.0
STARTING, RUNNING, FINISHED, STOPPED = "starting", "running", "finished", "stopped"
TRAINING, JOINING = "training", "joining"
"""A worker's standing, unless it is how the worker was lost."""

_QUIET_SECONDS = 3 * PULSE_SECONDS


class LinkReading(NamedTuple):
    """By the worker that receives."""

    peer: int
    rate: int
    """Bytes a second."""
    idle: float | None
    """Seconds since the last message."""
    stuck: float
    """Seconds for which the peer has not answered, once that is too long."""
    via: int | None


class Reading(NamedTuple):
    step: int = 0
    speed: float = 0.0
    loss: float | None = None
    computing: float = 0.0
    waiting: float = 0.0
    sent: int = 0
    distance: float | None = None
    """From the last mean that was taken, over its length."""
    links: Sequence[LinkReading] = ()
    spread: float | None = None
    """The same for now, as the leader estimates it."""
    age: float = 0.0
    """In seconds. A pulse has it only of a worker that has stopped answering."""

    @classmethod
    def decode(cls, plain: Sequence[Any]) -> "Reading":
        reading = cls(*plain)
        return reading._replace(links=[LinkReading(*link) for link in reading.links])


class Pulse(NamedTuple):
    state: str
    workers: Sequence[tuple[int, str, Reading]] = ()
    """Each rank, with its standing in words."""
    time: float = 0.0

    def encode(self) -> str:
        return json.dumps(self._replace(time=round(time.time(), 3)), separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> "Pulse | None":
        try:
            state, workers, then = json.loads(text)
            rows = [(int(rank), str(how), Reading.decode(plain)) for rank, how, plain in workers]
            return cls(str(state), rows, float(then))
        except (ValueError, TypeError):
            return None

    def describe(self) -> dict[str, Any]:
        """With names, as `looseknit status --json` prints it."""
        workers = [
            {"rank": rank, "state": how, "step": r.step, "loss": r.loss}
            | {"steps_per_second": r.speed, "distance": r.spread, "silent_seconds": r.age}
            for rank, how, r in self.workers
        ]
        links = [
            {"from": link.peer, "to": rank, "mbit_s": float(f"{8e-6 * link.rate:.3g}")}
            | {"last_swap_seconds": link.idle}
            | {"stuck_seconds": link.stuck, "via": link.via}
            for rank, _, r in self.workers
            for link in r.links
        ]
        return {
            "state": self.state,
            "time": self.time or round(time.time(), 3),
            "workers": workers,
            "links": links,
        }


class PulseWatch:
    """A job that was killed says nothing, so only a pulse that changes shows that one runs."""

    def __init__(self, coordinator: Coordinator) -> None:
        self.changes = 0
        self._coordinator, self._text, self._changed_at = coordinator, "", time.monotonic()

    def may_run(self) -> bool:
        before, self._text = self._text, self._coordinator.read(PULSE_KEY)
        if before != self._text:
            self.changes, self._changed_at = self.changes + bool(before), time.monotonic()
        pulse = Pulse.decode(self._text)
        is_quiet = time.monotonic() - self._changed_at > _QUIET_SECONDS
        if not pulse or pulse.state in (FINISHED, STOPPED) or is_quiet:
            self.changes = 0
            return False
        return True
