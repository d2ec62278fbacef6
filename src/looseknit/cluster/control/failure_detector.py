"""Judges from their answers which processes are gone. It is told the time, and reads no clock."""

import math
from collections import defaultdict
from collections.abc import Iterable

_LEAST_LAG = 0.25
_LAGS_TO_WAIT = 4  # TCP resends a lost packet after about two round trips, and then after four
_OUT_OF_TOUCH = 0.75  # of the timeout


class FailureDetector:
    def __init__(self, timeout: float) -> None:
        self.lag = 0.0
        """The longest round trip of late."""
        self._timeout = timeout
        self._heard_at: defaultdict[str, float] = defaultdict(lambda: -math.inf)
        self._back_at: defaultdict[str, float] = defaultdict(lambda: -math.inf)
        """When it was first heard again, after it had been out of touch."""
        self._expected_at: dict[str, float] = {}
        self._ended_at: dict[str, float] = {}
        self._absent_until = -math.inf

    @property
    def grace(self) -> float:
        """Added to each wait for an answer: on a full link, those queue behind other traffic."""
        return min(_LAGS_TO_WAIT * self.lag, 2 * self._timeout) if self.lag >= _LEAST_LAG else 0.0

    def expect(self, addresses: Iterable[str], now: float) -> None:
        """Their silence counts from now."""
        self._expected_at.update(dict.fromkeys(addresses, now))

    def note_own_absence(self, addresses: Iterable[str], now: float) -> None:
        """Until now this process was frozen or offline, and could hear none of them."""
        self.expect(addresses, now)
        self._absent_until = now

    def is_unconfirmed(self, address: str, now: float) -> bool:
        """It passes for responsive only because this process was away."""
        is_recent = now - self._absent_until <= self._timeout / 2 + self.grace
        has_answered = self._heard_at[address] >= self._absent_until
        return is_recent and not has_answered and not self.has_ended(address)

    def hear(self, address: str, then: float, now: float) -> None:
        """It was alive `then`. A network that heals delivers old answers, with no gap in them."""
        if _OUT_OF_TOUCH * self._timeout < now - self._heard_at[address] < math.inf:
            self._back_at[address] = now
        self._heard_at[address] = max(self._heard_at[address], then)

    def hear_through(self, leader: str, addresses: Iterable[str], now: float) -> None:
        """Only the leader listens to all, and it says whom it hears."""
        for address in addresses:
            self.hear(address, self._heard_at[leader], now)

    def note_end(self, address: str, now: float) -> None:
        self._ended_at.setdefault(address, now)

    def has_ended(self, address: str) -> bool:
        return address in self._ended_at

    def ended_in_touch(self, address: str) -> bool:
        """If not, it may have ended because it had finished the job with another side."""
        heard_at, timeout = self._heard_at[address], self._timeout
        was_settled = heard_at - self._back_at[address] > timeout / 2
        return was_settled and self._ended_at[address] - heard_at < _OUT_OF_TOUCH * timeout

    def silence(self, address: str, now: float) -> float:
        return now - max(self._heard_at[address], self._expected_at.get(address, -math.inf))

    def is_silent(self, address: str, now: float, seconds: float) -> bool:
        return self.has_ended(address) or self.silence(address, now) > seconds + self.grace

    def is_responsive(self, address: str, now: float) -> bool:
        return not self.is_silent(address, now, self._timeout / 2)
