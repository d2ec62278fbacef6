"""A virtual clock, and processes whose threads run one at a time in an order that never varies."""

import heapq
import itertools
import threading
from collections.abc import Callable


class Ended(BaseException):
    """Unwinds the threads that are left when a simulation is over."""


class World:
    def __init__(self) -> None:
        self.now, self.error = 0.0, None
        self.running: _Thread | None = None
        self.threads: list[_Thread] = []
        self.is_over = False
        self._events: list[tuple] = []
        self._order, self._main = itertools.count(), _Thread(None)
        self._is_done: Callable[[], bool] = lambda: False

    def at(self, time: float, action, process: "Process | None" = None) -> None:
        """`action` is a function, or a thread to wake. It waits while its process is frozen."""
        heapq.heappush(self._events, (time, next(self._order), action, process))

    def run(self, is_done: Callable[[], bool]) -> None:
        self._is_done = is_done
        self.hand_over(self._main)

    def close(self) -> None:
        self.is_over = True
        for thread in self.threads:
            if not thread.has_ended:
                thread.turn.release()
            thread.real.join()

    def hand_over(self, own: "_Thread") -> None:
        """Serve events on this thread until one is another thread's turn, or its own."""
        following = self._next_thread()
        self.running = following
        if following is not own:
            following.turn.release()
            if not own.has_ended:
                own.turn.acquire()

    def _next_thread(self) -> "_Thread":
        while self._events and not self.error and not self._is_done():
            self.now, _, action, process = heapq.heappop(self._events)
            if process and process.is_dead:
                continue
            if process and process.put_off is not None:
                process.put_off.append(action)
            elif isinstance(action, tuple):
                thread, wait = action
                if thread.waits == wait:
                    return thread
            else:
                try:
                    action()
                except Exception as error:
                    self.error = error
        return self._main


class _Thread:
    def __init__(self, real: threading.Thread | None) -> None:
        self.real, self.turn, self.waits, self.has_ended = real, threading.Lock(), 0, False
        self.turn.acquire()


class Process:
    """The `Runtime` of one worker."""

    def __init__(self, world: World) -> None:
        self.world, self.is_dead = world, False
        self.put_off: list | None = None
        """What fell due while it was frozen, if it is."""
        self._waiting: dict[_Thread, Callable[[], object]] = {}

    def freeze(self) -> None:
        self.put_off = self.put_off or []

    def thaw(self) -> None:
        actions, self.put_off = self.put_off or [], None
        for action in actions:
            self.world.at(self.world.now, action, self)

    def monotonic(self) -> float:
        return self.world.now

    def thread_time(self) -> float:
        return 0.0

    def sleep(self, seconds: float) -> None:
        self.wait(lambda: False, seconds)

    def call(self, function: Callable[[], None], delay: float = 0.0) -> None:
        self.world.at(self.world.now + delay, function, self)

    def spawn(self, function: Callable[[], None]) -> None:
        world = self.world

        def run() -> None:
            thread.turn.acquire()
            try:
                if not world.is_over:
                    function()
            except Ended:
                pass
            except Exception as error:
                world.error = world.error or error
            thread.has_ended = True
            if not world.is_over:
                world.hand_over(thread)

        if not world.is_over:
            world.threads.append(thread := _Thread(threading.Thread(target=run, daemon=True)))
            thread.real.start()
            world.at(world.now, (thread, 0), self)

    def wait(self, condition: Callable[[], object], seconds: float) -> bool:
        world, thread, deadline = self.world, self.world.running, self.world.now + seconds
        while not world.is_over and not condition() and world.now < deadline:
            thread.waits += 1
            self._waiting[thread] = condition
            world.at(deadline, (thread, thread.waits), self)
            world.hand_over(thread)
            thread.waits += 1
            self._waiting.pop(thread, None)
        if world.is_over:
            raise Ended
        return bool(condition())

    def notify(self) -> None:
        for thread in [thread for thread, condition in self._waiting.items() if condition()]:
            del self._waiting[thread]
            self.world.at(self.world.now, (thread, thread.waits), self)

    def close(self) -> None:
        pass
