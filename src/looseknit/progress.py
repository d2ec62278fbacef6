"""Progress on standard error: a bar on a terminal, plain lines anywhere else."""

import functools
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

log = logging.getLogger(__name__)

Show = Callable[[float, str], None]
"""Takes the fraction done, and a few words."""

_SECONDS_BETWEEN_LINES = 10.0


@contextmanager
def showing_progress(shown: Callable[[], bool] = lambda: True) -> Iterator[Show]:
    """It appears when first `shown`: a worker may become the leader at any time."""
    with ExitStack() as stack:
        display = functools.cache(lambda: stack.enter_context(_display()))
        yield lambda fraction, words: display()(fraction, words) if shown() else None


@contextmanager
def _display() -> Iterator[Show]:
    if sys.stderr.isatty():
        from rich import progress as bars
        from rich.console import Console

        columns = (
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TimeRemainingColumn(),
            bars.TextColumn("left"),
        )
        console = Console(stderr=True)
        with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("", total=1)
            yield lambda fraction, words: bar.update(task, completed=fraction, description=words)
    else:
        yield _Lines()


class _Lines:
    def __init__(self) -> None:
        self._began = self._printed_at = time.monotonic()
        self._first = 1.0

    def __call__(self, fraction: float, words: str) -> None:
        now, self._first = time.monotonic(), min(self._first, fraction)
        if now - self._printed_at >= _SECONDS_BETWEEN_LINES and (done := fraction - self._first):
            self._printed_at = now
            left = timedelta(seconds=round((now - self._began) * (1 - fraction) / done))
            log.info("%s: %d%% done, %s left", words, 100 * fraction, left)
