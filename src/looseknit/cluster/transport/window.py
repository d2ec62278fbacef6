"""How many bytes may be on their way to one worker."""

import math

_LEAST, _FIRST, _MOST = 1 << 14, 1 << 16, 1 << 24
_PACKET_SIZES = 1 << 13, 1 << 20  # smaller ones would spend a thin link on headers and answers
_QUEUING_SECONDS = 0.25


class Window:
    """As many as fill the path. More would only queue, and heartbeats would queue behind them."""

    def __init__(self) -> None:
        self.size = _FIRST
        self.round_trip = 0.0
        """In seconds. Quick to rise, and slow to fall."""
        self.was_full = False
        self._quickest = math.inf

    @property
    def packet_size(self) -> int:
        return min(max(self.size // 4, _PACKET_SIZES[0]), _PACKET_SIZES[1])

    @property
    def usual_round_trip(self) -> float:
        """Without what an outage has added."""
        return min(self.round_trip, self._quickest + _QUEUING_SECONDS)

    def update(self, round_trip: float, acknowledged: int) -> None:
        self.round_trip = max(round_trip, 0.8 * self.round_trip + 0.2 * round_trip)
        self._quickest = min(self._quickest, round_trip)
        if round_trip > self._quickest + _QUEUING_SECONDS:
            self.size = max(self.size - acknowledged // 2, _LEAST)
        elif self.was_full:
            self.size = min(self.size + acknowledged, _MOST)

    def close_down(self) -> None:
        """The path has stopped answering, so a replay must not flood it."""
        self.size = _LEAST
