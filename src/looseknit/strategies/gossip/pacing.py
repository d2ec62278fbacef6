"""How much a link may carry, and how much of a step the coding may take."""

import math

_CODING_SHARE = 0.06  # of a step
_FREE_SECONDS = 0.0005  # of coding in a step, which nobody would miss
_LONGEST_PERIOD = 8.0
_SMOOTHING = 0.1

_FIRST_BITS = 0.1
_FIRST_GROWTH = 1.08  # a step; a shaper's burst hides any excess at first, and then it queues
_GROWTH = 0.004
_BACKOFF = 0.85

# With fewer bits on every link, workers drift so far apart that their mean is worse than one alone.
_FEWEST_BITS = 0.004


class Timer:
    """Of one worker's steps, and of the coding between them."""

    def __init__(self, now: float) -> None:
        self.step_seconds = 0.0
        self.period = 2.0
        """The fewest steps between two swaps of a part at which coding keeps within its share."""
        self._stepped_at, self._coding_seconds = now, 0.0

    def record(self, began: float, ended: float) -> None:
        """The coding after a step took that long."""
        seconds, self._stepped_at = ended - self._stepped_at, ended
        # Slow to rise, so that a pause to evaluate does not pass for a long step.
        known = min(self.step_seconds or seconds, 2 * seconds)
        self.step_seconds = known + _SMOOTHING * (min(seconds, 3 * known) - known)
        self._coding_seconds += _SMOOTHING * (ended - began - self._coding_seconds)
        excess = self._coding_seconds / max(_CODING_SHARE * self.step_seconds, _FREE_SECONDS)
        self.period = min(max(self.period * min(excess, 2) ** 0.05, 1), _LONGEST_PERIOD)

    def pause(self, bits: float) -> float:
        """Seconds to add to each step, so that a link which allows too few bits allows more."""
        return self.step_seconds * (1 - min(max(bits / _FEWEST_BITS, 0.2), 1) ** 3)


class Allowance:
    """Congestion control for one direction of a link, in bits for each weight and step.

    It grows until messages come late. By then any burst that a traffic shaper allows is spent, so
    the rate at which they arrive is the one that the link sustains. It falls to just below that.
    """

    def __init__(self, most: float) -> None:
        self.bits = _FIRST_BITS
        self._most = most
        self._calm_steps = math.inf
        self._stale = 0

    def grow(self, steps: float) -> None:
        """Messages came in time for that many steps."""
        if self._stale:
            self._stale -= 1
        elif self._calm_steps == math.inf:
            self.bits = min(self.bits * _FIRST_GROWTH**steps, self._most)
        else:
            # By the root, so that links which share a wire end up with equal parts of it.
            self._calm_steps += steps
            gain = _GROWTH * math.sqrt(self.bits) * (1 + self._calm_steps / 8)
            self.bits = min(self.bits + steps * min(gain, (_FIRST_GROWTH - 1) * self.bits), self._most)

    def fall(self, delivered: float, unanswered: int) -> None:
        """A message came late, with `delivered` bits arriving. Those sent since will be late too."""
        if self._stale:
            self._stale -= 1
            return
        # Once the link is known, a delay is more likely someone else's passing traffic.
        least = self.bits / (16 if self._calm_steps == math.inf else 2)
        self.bits = max(_BACKOFF * min(delivered, self.bits), least)
        self._calm_steps, self._stale = 0, unanswered + 1
