"""Calls to the store on behalf of the training thread, which a frozen store would block."""

import queue
import threading
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any, TypeVar

import torch.distributed as dist

from looseknit.cluster.roster import COORDINATOR_GONE, Roster
from looseknit.cluster.store import own_client
from looseknit.errors import WorkerLostError

T = TypeVar("T")
_Errand = tuple[Callable[[dist.Store], Any], Future[Any]]

_POLL = 0.05


class Clerk:
    def __init__(self, store: dist.Store, roster: Roster) -> None:
        self._store, self._roster = store, roster
        self._errands: queue.SimpleQueue[_Errand | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="looseknit-clerk", daemon=True)
        self._thread.start()

    def begin(self, errand: Callable[[dist.Store], T]) -> Future[T]:
        future: Future[T] = Future()
        self._errands.put((errand, future))
        return future

    def result(self, future: Future[T]) -> T:
        """Waits for as long as this worker is a member that hears from the coordinator."""
        while not futures.wait([future], _POLL).done:
            self._roster.check()
        try:
            return future.result()
        except dist.DistNetworkError:
            self._roster.fail(COORDINATOR_GONE)
            raise WorkerLostError(self._roster.failure) from None

    def close(self, seconds: float) -> None:
        self._errands.put(None)
        self._thread.join(seconds)

    def _run(self) -> None:
        store = None
        while work := self._errands.get():
            errand, future = work
            try:
                store = store or own_client(self._store)
                future.set_result(errand(store))
            except Exception as error:
                future.set_exception(error)
