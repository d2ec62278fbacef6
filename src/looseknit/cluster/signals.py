"""Turns the signals that would end a worker into a request to save first."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_DEFAULTS: dict[int, Any] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGUSR1: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}


class Stopped(SystemExit):
    """Ends the process as the signal would have, with no traceback."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.signal = signal.Signals(number)


class StopSignals:
    _unanswered = 0

    def __init__(self) -> None:
        self.received, StopSignals._unanswered = StopSignals._unanswered, 0
        self._process = os.getpid()

    def leave_to_next_job(self) -> None:
        """A signal that came too late to stop this job must stop the script's next."""
        StopSignals._unanswered = self.received

    @contextmanager
    def caught(self) -> Iterator[None]:
        """A signal that the script itself handles or ignores stays the script's."""
        in_main = threading.current_thread() is threading.main_thread()
        free = [n for n, default in _DEFAULTS.items() if in_main and signal.getsignal(n) == default]
        for number in free:
            signal.signal(number, self._note)
        try:
            yield
        finally:
            for number in free:
                if signal.getsignal(number) == self._note:
                    signal.signal(number, _DEFAULTS[number])

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a forked loader, which its worker will end
            if number == signal.SIGTERM:
                os._exit(128 + number)
        elif number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        elif not self.received:
            self.received = number
