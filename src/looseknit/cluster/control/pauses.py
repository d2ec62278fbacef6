"""Notices that this process was frozen, and whether the others trained on meanwhile."""

from collections.abc import Mapping

from looseknit.cluster.control.status import Status
from looseknit.cluster.limits import Limits

_SHORTEST_PAUSE = 2.0
_STEPS_TO_MISS = 10
_BEATS_TO_HEAR_ALL = 3


class Pauses:
    def __init__(self, limits: Limits, now: float) -> None:
        self.left_behind = False
        self._heartbeat, self._noted_at, self._thawed_at = limits.heartbeat, now, now
        self._steps_before: dict[int, int] = {}

    def is_unsure(self, now: float) -> bool:
        """For any thread: there has been a pause, and `left_behind` may yet change."""
        return now - self._noted_at > _SHORTEST_PAUSE or bool(self._steps_before)

    def note(self, now: float, statuses: Mapping[int, Status]) -> bool:
        """Call it before each input. Returns whether a pause has just ended."""
        thawed = now - self._noted_at > _SHORTEST_PAUSE
        if thawed:
            self._thawed_at, self._steps_before = now, {w: s.steps for w, s in statuses.items()}
        elif self._steps_before:
            steps = ((statuses.get(w), before) for w, before in self._steps_before.items())
            self.left_behind = any(s and s.steps - then >= _STEPS_TO_MISS for s, then in steps)
            if self.left_behind or now - self._thawed_at >= _BEATS_TO_HEAR_ALL * self._heartbeat:
                self._steps_before = {}
        self._noted_at = now
        return thawed
