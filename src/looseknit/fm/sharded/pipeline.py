"""Steps that overlap. In each tick a worker opens a letter from every other, and sends one.

A step's features are asked for in one tick, served `lag` ticks later, and used `lag` ticks after
that. Their gradient takes another `lag` to reach its owners. All workers keep to the same ticks,
so no result depends on timing.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.gradients import BatchWeights
from looseknit.fm.kernels.messages import longest_message, pack
from looseknit.fm.sharded.letters import Letter, Mail, Sections
from looseknit.fm.sharded.step import Apply, Step

_NO_REQUEST = np.empty(0, np.uint64)


class Timetable(NamedTuple):
    lag: int
    overlaps: bool
    """Whether letters leave before the tick's computing, so that its gradient goes in the next."""
    spacing: int
    """Ticks from one step to the next."""

    @staticmethod
    def with_delay(delay: int) -> "Timetable":
        """A batch's weights lack the updates of the `delay` steps before it."""
        if delay == 0:
            return Timetable(lag=1, overlaps=False, spacing=2)
        return Timetable(lag=(delay + 1) // 2, overlaps=delay % 2 == 0, spacing=1)


@dataclass
class Pipeline:
    mail: Mail
    timetable: Timetable
    workers: int
    dim: int
    longest_request: int
    """Of any worker."""
    compute: Callable[[Step], float]
    apply: Apply | None
    """None if there are no gradients."""
    helper: Executor | None
    """A thread to compute on, while this one serves."""
    _steps: dict[int, Step] = field(default_factory=dict)
    """By the tick in which they asked."""

    def run(self, steps: Iterator[Step], count: int) -> float:
        """Every worker has `count` steps. Returns the sum of what `compute` gave."""
        (lag, overlaps, spacing), loss = self.timetable, 0.0
        last_letter = spacing * (count - 1) + 2 * lag + overlaps
        result: Callable[[], float] = float
        self.mail.expect(self._most_bytes(0, incoming=True))
        for tick in range(last_letter + lag + 1):
            mail = self.mail.open() if tick >= lag else Sections([], [], [])
            if (step := self._steps.pop(tick - 3 * lag - overlaps, None)) and self.apply:
                step.update(mail.gradients, self.apply)
            if tick > last_letter:
                continue
            if tick % spacing == 0 and (step := next(steps, None)):
                self._steps[tick] = step
            letters = self._begin_letters(tick, mail.requests)
            if tick < last_letter:
                self.mail.expect(self._most_bytes(tick + 1, incoming=True))
            if overlaps:
                loss += result()
                self._send(letters, tick)
            result = self._start(self._steps.get(tick - 2 * lag), mail.weights)
            if not overlaps:
                loss += result()
                self._send(letters, tick)
        return loss

    def _start(self, step: Step | None, weights: list[Array]) -> Callable[[], float]:
        if step is None:
            return float
        step.receive(weights)
        if self.helper:
            return self.helper.submit(self.compute, step).result
        return partial(float, self.compute(step))

    def _begin_letters(self, tick: int, requests: list[Array]) -> list[Letter]:
        served, asking = self._served_in(tick), self._steps.get(tick)
        weights = served.serve(requests) if served else None
        letters = self.mail.blank(self._most_bytes(tick, incoming=False))
        for peer, letter in enumerate(letters):
            size = (
                self._pack(weights, served.asked.places[peer], letter) if served and weights else 0
            )
            letter.close_section(size)
            request = asking.asking.requests[peer] if asking else _NO_REQUEST
            letter.room(np.uint64)[: len(request)] = request
            letter.close_section(request.nbytes)
        return letters

    def _send(self, letters: list[Letter], tick: int) -> None:
        step = self._answered_in(tick)
        for peer, letter in enumerate(letters):
            size = self._pack(step.gradient, step.asking.places[peer], letter) if step else 0
            letter.close_section(size)
        self.mail.send(letters)

    def _pack(self, weights: BatchWeights, places: Array, letter: Letter) -> int:
        return 4 * pack(weights, places, self.dim, letter.room(np.float32)[None])

    def _most_bytes(self, tick: int, incoming: bool) -> list[int]:
        """Of that tick's letters: weights answer this worker's request, or the other's."""
        sizes = [8 * self.longest_request] * self.workers
        for step, own in (
            (self._served_in(tick), incoming),
            (self._answered_in(tick), not incoming),
        ):
            if step:
                for peer, places in enumerate((step.asking if own else step.asked).places):
                    sizes[peer] += 4 * longest_message(len(places), self.dim)
        return sizes

    def _served_in(self, tick: int) -> Step | None:
        return self._steps.get(tick - self.timetable.lag)

    def _answered_in(self, tick: int) -> Step | None:
        """The step whose gradient is in that tick's letters."""
        lag, overlaps, _ = self.timetable
        return self._steps.get(tick - 2 * lag - overlaps) if self.apply else None
