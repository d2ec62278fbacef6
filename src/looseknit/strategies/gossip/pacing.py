"""How much a link may carry, and how much of a step the coding may take."""

import math

_CODING_SHARE = 0.06  # of a step
_FREE_SECONDS = 0.0005  # of coding in a step, which nobody would miss
# In steps. A swap at every step does worse: it corrects what a worker's own next step also does.
_PERIODS = (2.0, 8.0)
_SMOOTHING = 0.1

_FIRST_BITS = 0.1
_FIRST_BYTES = (1 << 10, 1 << 18)  # a step, whatever the model's size
# A shaper's burst hides an excess for many steps, unless one step's bytes would fill it.
_CAUTIOUS_GROWTH, _BOLD_GROWTH, _BURST_BYTES = 0.05, 0.2, 1 << 16
_GROWTH = 0.0007
_BACKOFF = 0.9
_EARLY = 0.6  # of the delay at which a message is late

# With fewer bits on every link, workers drift so far apart that their mean is worse than one alone.
_FEWEST_BITS = 0.004


class Timer:
    """Of one worker's steps, and of the coding between them."""

    def __init__(self, now: float) -> None:
        self.step_seconds = 0.0
        self.period = _PERIODS[0]
        """The fewest steps between two swaps of a part at which coding keeps within its share."""
        self._stepped_at, self._coding_seconds = now, 0.0

    def record(self, now: float, coding_seconds: float) -> None:
        seconds, self._stepped_at = now - self._stepped_at, now
        # Slow to rise, so that a pause to evaluate does not pass for a long step.
        known = min(self.step_seconds or seconds, 2 * seconds)
        self.step_seconds = known + _SMOOTHING * (min(seconds, 3 * known) - known)
        self._coding_seconds += _SMOOTHING * (coding_seconds - self._coding_seconds)
        excess = self._coding_seconds / max(_CODING_SHARE * self.step_seconds, _FREE_SECONDS)
        self.period = min(max(self.period * min(excess, 2) ** 0.05, _PERIODS[0]), _PERIODS[1])

    def pause(self, bits: float) -> float:
        """Seconds to add to each step, so that a link which allows too few bits allows more."""
        return self.step_seconds * (1 - min(max(bits / _FEWEST_BITS, 0.2), 1) ** 3)


class Allowance:
    """Congestion control for one direction of a link, in bits for each weight and step.

    It grows until messages come late. By then any burst that a traffic shaper allows is spent, so
    the rate at which they arrive is the one that the link sustains. It falls to just below that.
    """

    def __init__(self, weights: int, most: float) -> None:
        first = min(max(_FIRST_BITS * weights / 8, _FIRST_BYTES[0]), _FIRST_BYTES[1])
        self.bits = min(max(8 * first / weights, 2 * _FEWEST_BITS), most)
        self.is_starting = True
        """No message has been late yet."""
        self._most, self._burst = most, 8 * _BURST_BYTES / weights
        self._calm_steps = self._delay = 0.0
        self._stale = 0

    def update(self, delay: float, delivered: float, steps: float, unanswered: int) -> None:
        """After a swap that was to last for `steps`. Above 1, `delay` means that it came late."""
        rising, self._delay = delay > self._delay, delay
        if self._stale:  # it was sent before the last fall
            self._stale -= 1
        elif delay < _EARLY:
            self._grow(steps)
        elif delay > 1 and rising:
            # Once the link is known, a delay is more likely someone else's passing traffic.
            least = self.bits / (16 if self.is_starting else 2)
            self.bits = max(_BACKOFF * min(delivered, self.bits), least)
            self.is_starting, self._calm_steps, self._stale = False, 0, unanswered + 1

    def _grow(self, steps: float) -> None:
        self._calm_steps += steps
        growth = _BOLD_GROWTH if self.bits > self._burst else _CAUTIOUS_GROWTH
        if not self.is_starting:
            # By the root, so that links which share a wire end up with equal parts of it.
            growth = min(growth, _GROWTH * (1 + self._calm_steps / 8) / math.sqrt(self.bits))
        self.bits = min(self.bits * (1 + growth) ** min(steps, _PERIODS[1]), self._most)
