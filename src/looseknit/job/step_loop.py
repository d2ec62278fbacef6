"""A loop over `job.steps`."""

from collections.abc import Iterator

from looseknit.errors import UsageError
from looseknit.job.barriers import Barriers
from looseknit.job.data import sharding
from looseknit.job.lone_calls import waiting_calls
from looseknit.job.states import Occurrence, Place
from looseknit.job.step_numbers import StepNumbers
from looseknit.job.tracker import LoopTracker
from looseknit.job.worker import Worker

NESTED = "job.epochs and job.steps cannot be nested. Count with one of them."


class StepLoop:
    def __init__(self, worker: Worker, barriers: Barriers, tracker: LoopTracker) -> None:
        self._worker, self._barriers, self._tracker = worker, barriers, tracker
        tracker.on_leaving_early.append(self._skip_what_is_left)
        self._counted = 0
        """Over every `job.steps` so far."""

    @property
    def has_begun(self) -> bool:
        return self._counted > 0

    def excess(self) -> int:
        """Steps that a checkpoint had trained, and that this script does not ask for."""
        return max(self._worker.position.number - self._counted, 0) if self._counted else 0

    def _skip_what_is_left(self) -> None:
        self._worker.position.number = max(self._worker.position.number, self._counted)

    def steps(self, count: int, every: int, reseed: bool) -> Iterator[int]:
        worker, tracker = self._worker, self._tracker
        numbers = range(self._counted, self._counted + count)
        if tracker.place is not Place.OUTSIDE_EPOCHS:
            raise UsageError(NESTED)
        tracker.skip_what_is_left()
        self._counted, tracker.is_balanced, worker.reads_steps = numbers.stop, True, True
        tracker.rejoin_if_left_out()
        tracker.note(Occurrence.STEPS_BEGAN)
        try:
            while worker.position.number < numbers.stop:
                yield from self._take_steps(numbers, every, reseed)
        finally:
            tracker.note(Occurrence.LOOP_LEFT)
        if worker.position.number == numbers.stop and not worker.position.in_epochs:
            worker.position.fraction = 1.0

    def _take_steps(self, numbers: range, every: int, reseed: bool) -> Iterator[int]:
        """Until the last, or until this worker takes another's state and place."""
        worker, group, position = self._worker, self._worker.group, self._worker.position
        tracker, is_free = self._tracker, worker.policy.keeps_own_pace and not group.alone
        first = tracker.number = position.number
        counts = sharding.step_counts(group, first) if is_free else iter(())
        counter = StepNumbers(numbers, first, every, counts)
        while worker.position is position and tracker.number < numbers.stop:
            position.fraction = (position.number - numbers.start) / len(numbers)
            barriers = group.barriers
            worker.note(Occurrence.COUNTED_STEPS)
            if reseed:
                worker.draw_apart()
            yield tracker.number - numbers.start
            group.own.work += 1
            if is_free:
                awaited = [mark.number for mark in waiting_calls(group)]
                number = counter.following(awaited, may_repeat=group.barriers == barriers)
                tracker.number = group.siblings.first("the end of a step", number)
            else:
                tracker.number = max(tracker.number + 1, self._barriers.number_in_step())
            position.number = max(position.number, tracker.number)
            tracker.note(Occurrence.STEP_ENDED)
            if not is_free:
                tracker.number = max(tracker.number, self._barriers.number_in_step())
                position.number = tracker.number
