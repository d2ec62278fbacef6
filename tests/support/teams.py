"""The workers of `fm` as threads of one process, with queues in place of gloo."""

import queue
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

from looseknit.cli import main
from looseknit.fm.model import Model
from looseknit.fm.sharded.engine import ShardedEngine
from looseknit.fm.sharded.team import ClusterTeam

_own = threading.local()


class Wires:
    def __init__(self):
        self._queues, self._lock, self.cut = defaultdict(queue.SimpleQueue), threading.Lock(), False

    def group(self, rank, size):
        def send(tensors, peer, tag):
            self._queue(rank, peer, tag).put(tensors[0].clone())
            return SimpleNamespace(wait=lambda patience: None)

        def recv(tensors, peer, tag):
            def wait(patience):
                message = self._next(self._queue(peer, rank, tag))
                tensors[0][: len(message)] = message

            return SimpleNamespace(wait=wait)

        return SimpleNamespace(rank=lambda: rank, size=lambda: size, send=send, recv=recv)

    def _queue(self, *key):
        with self._lock:
            return self._queues[key]

    def _next(self, messages):
        while True:
            try:
                return messages.get(timeout=0.2)
            except queue.Empty:
                if self.cut:
                    raise KeyboardInterrupt from None


def on_team(size, work):
    """Each worker's result of `work(team)`."""
    wires = Wires()

    def worker(rank):
        try:
            return work(ClusterTeam(wires.group(rank, size), patience=60))
        finally:
            wires.cut = True

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(worker, range(size)))


@contextmanager
def working(dim, threads, faults, advice, max_delay=None):
    yield ShardedEngine(Model(dim), threads, _own.team, max_delay)


def team_command(monkeypatch, size, *arguments):
    """The exit codes of a command's workers."""

    def work(team):
        _own.team = team
        return main(list(map(str, arguments)))

    with monkeypatch.context() as patch:
        for module in ("training", "trained"):
            patch.setattr(f"looseknit.fm.{module}.working", working)
        # Threads share a process id, and with it their locks.
        patch.setattr("looseknit.runs.lock._sweep", lambda *arguments: None)
        patch.setattr(
            "looseknit.cli.workers.find_placement", lambda **_: SimpleNamespace(size=size)
        )
        return on_team(size, work)
