"""The clock and the threads of one worker. A simulation supplies its own."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from typing import Protocol

_ENDING_SECONDS = 1.0


class Clock(Protocol):
    """What is needed of the module `time`."""

    def monotonic(self) -> float: ...

    def thread_time(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


class Runtime(Clock, Protocol):
    """The protocol runs on one thread, the agent's, which never blocks. Others wait for it."""

    def call(self, function: Callable[[], None], delay: float = 0.0) -> None:
        """Run it on the agent's thread. Those with no delay run in the order given."""

    def spawn(self, function: Callable[[], None]) -> None:
        """Run it on a new thread, where it may block."""

    def wait(self, condition: Callable[[], object], seconds: float) -> bool:
        """Whether it came true in time. It is tried again after each `notify`."""

    def notify(self) -> None: ...

    def close(self) -> None: ...


class ThreadRuntime:
    monotonic = staticmethod(time.monotonic)
    thread_time = staticmethod(time.thread_time)
    sleep = staticmethod(time.sleep)

    def __init__(self) -> None:
        self.loop = asyncio.SelectorEventLoop()
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="looseknit-agent", daemon=True)
        self._thread.start()

    def call(self, function: Callable[[], None], delay: float = 0.0) -> None:
        with contextlib.suppress(RuntimeError):  # the loop is closed
            if delay:
                self.loop.call_soon_threadsafe(self.loop.call_later, delay, function)
            else:
                self.loop.call_soon_threadsafe(function)

    def spawn(self, function: Callable[[], None]) -> None:
        threading.Thread(target=function, name="looseknit", daemon=True).start()

    def wait(self, condition: Callable[[], object], seconds: float) -> bool:
        with self._changed:
            return bool(self._changed.wait_for(condition, seconds))

    def notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        self.call(self.loop.stop)
        self._thread.join(_ENDING_SECONDS)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop):  # it ends what is left, and the loop
            self.loop.run_forever()
