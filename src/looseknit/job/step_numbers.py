"""The numbers that `job.steps` gives a worker, which follow the count over all workers."""

from collections import deque
from collections.abc import Collection, Iterator

_SLACK = 2  # steps by which a worker may be ahead or behind, and go on one by one
_REMEMBERED = 10_000


class StepNumbers:
    """A worker that is behind skips numbers, and one that is ahead repeats them.

    Loops act on `step % 100 == 0`, or on `step + 1`. So multiples of `every`, the numbers before
    them and the last number come exactly once.
    """

    def __init__(self, numbers: range, first: int, every: int, counts: Iterator[int]) -> None:
        """`counts` gives, after each step, the number that the job as a whole has come to."""
        self._furthest = first
        self._numbers, self._every, self._counts = numbers, every, counts
        self._skipped: deque[int] = deque(maxlen=_REMEMBERED)

    def following(self, awaited: Collection[int], may_repeat: bool) -> int:
        """Other workers wait at a barrier in the steps `awaited`, so it takes those too."""
        for number in sorted(awaited):
            if number in self._skipped:
                self._skipped.remove(number)
                return number
        own = self._furthest
        count = next(self._counts) if own + 1 < self._numbers.stop else own + 1
        if count > own + 1 + _SLACK:
            later = (number for number in awaited if number > own)
            self._furthest = min(count, self._first_kept(own + 1), *later)
            self._skipped.extend(range(own + 1, self._furthest)[-_REMEMBERED:])
        elif count >= own + 1 - _SLACK or not may_repeat or self._first_kept(own) == own:
            self._furthest += 1
        return self._furthest

    def _first_kept(self, number: int) -> int:
        """From that one on."""
        to_multiple = (self._numbers.start - number) % self._every
        return min(number + max(to_multiple - 1, 0), self._numbers.stop - 1)
