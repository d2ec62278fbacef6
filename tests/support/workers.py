"""Runs a function in real worker processes, which find each other over loopback."""

import contextlib
import itertools
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from multiprocessing import forkserver, resource_tracker
from unittest import mock

import pytest

from looseknit.cluster.control.torch_store import serve

STRATEGIES = ["gossip", "sgp", "osgp", "dpsgd", "adpsgd", "local", "diloco", "allreduce"]

_ports = itertools.count(2 * (os.getpid() % 500), 2)  # a cluster's hub also takes the next
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["pytest", "looseknit.job", "support.preload"])


def fork_the_server():
    """From this process, before it has run any test. A new one would import everything again."""
    import support.preload  # noqa: F401

    def fork(python, arguments, kept):
        if pid := os.fork():
            return pid
        try:
            # Not closed: logging's handlers would then write to whatever got their numbers.
            nowhere = os.open(os.devnull, os.O_RDWR)
            for descriptor in set(range(3, 256)) - set(kept):
                with contextlib.suppress(OSError):
                    os.fstat(descriptor)
                    os.dup2(nowhere, descriptor)
            sys.stdin = None
            sys.stdout, sys.stderr = (os.fdopen(n, "w", buffering=1, closefd=False) for n in (1, 2))
            exec(arguments[-1], {})
        finally:
            os._exit(0)

    resource_tracker.ensure_running()
    with mock.patch("multiprocessing.util.spawnv_passfds", fork):
        forkserver.ensure_running()


def free_port():
    """Below those that the system gives to outgoing connections, and no other pytest process's."""
    first = 10_000 + 1000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
    for port in (first + next(_ports) % 1000 for _ in range(1000)):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    pytest.fail("no port is free")


def wait_until(condition, seconds=60, pause=0.01):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)


class Worker:
    def __init__(self, environment, function, args):
        self._results, sender = context.Pipe(duplex=False)
        self.process = context.Process(target=_work, args=(environment, sender, function, args))
        self.process.start()
        sender.close()

    def signal(self, number):
        os.kill(self.process.pid, number)

    def outcome(self, seconds=120):
        """What its function returned or raised."""
        if not self._results.poll(seconds):
            pytest.fail("a worker hangs")
        outcome = pickle.loads(self._results.recv_bytes())
        self.process.join(seconds)
        assert self.process.exitcode == 0
        return outcome

    def result(self):
        if isinstance(outcome := self.outcome(), BaseException):
            raise AssertionError("a worker failed") from outcome
        return outcome


class Team:
    """Starts workers at any time. The store is the test's, unless worker 0 is to hold it."""

    def __init__(self, size, holds_store=True):
        self.size, self._workers = size, []
        self._store = serve(socket.create_server(("127.0.0.1", 0))) if holds_store else None
        self._place = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": self._store.port if holds_store else free_port(),
            "TORCHELASTIC_USE_AGENT_STORE": holds_store,
        }

    def start(self, rank, function, *args):
        place = self._place | {"RANK": rank, "WORLD_SIZE": max(self.size, rank + 1)}
        self._workers.append(Worker(place, function, args))
        return self._workers[-1]

    def start_all(self, function, *args):
        return [self.start(rank, function, *args) for rank in range(self.size)]

    wait_until, pass_time = staticmethod(wait_until), staticmethod(time.sleep)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self._workers:
            worker.process.kill()
        for worker in self._workers:
            worker.process.join()


def outcomes(size, function, *args, seconds=120, absent=()):
    """For each rank, what `function(rank, *args)` returned or raised; None for those `absent`."""
    with Team(size, holds_store=False) as team:
        workers = enumerate(team.start_all(function, *args))
        return [None if rank in absent else worker.outcome(seconds) for rank, worker in workers]


def run_workers(size, function, *args, **options):
    results = outcomes(size, function, *args, **options)
    if errors := [result for result in results if isinstance(result, BaseException)]:
        raise ExceptionGroup("workers failed", errors)
    return results


def _work(environment, sender, function, args):
    os.environ.update({name: str(value) for name, value in environment.items()})
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        result = function(environment["RANK"], *args)
    except SystemExit as stop:
        result = SystemExit(stop.code)
    except Exception as error:
        traceback.print_exc()
        result = error
    sender.send_bytes(pickle.dumps(result))
