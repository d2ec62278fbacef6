"""The coordinator as a store of torch's, which is what torchrun and `init_process_group` offer."""

import contextlib
import hashlib
import os
import re
import selectors
import socket
import threading
import time
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist

from looseknit.cluster.addresses import route_to
from looseknit.cluster.control.coordinator import CoordinatorError
from looseknit.cluster.limits import START_SECONDS
from looseknit.cluster.transport.forks import open_sockets

_PREFIX = "looseknit"
_CALLING_SECONDS = 6.0
_FRESH_SECONDS = 1.5
_LONGEST_VALUE = 4 << 20  # the store hangs up on one of over 8 MiB
_REFERENCE = re.compile(rb"\xff(\w+) (\d+)\xff")  # that byte is in no UTF-8


class TorchStoreCoordinator:
    """It has one connection of its own, which it makes anew after a failure."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self._client: dist.Store | None = None
        self._sockets: dict[int, int] = {}
        self._lock, self._closed, self._called_at = threading.Lock(), False, 0.0

    def read(self, key: str) -> str:
        with self._calling() as client:
            return _unpacked(client, client.get(key)) if client.check([key]) else ""

    def put(self, key: str, text: str) -> None:
        with self._calling() as client:
            client.set(key, _packed(client, text))  # type: ignore[arg-type]
            client.check([key])  # `set` does not wait for an answer

    def append(self, key: str, text: str) -> None:
        with self._calling() as client:
            client.append(key, _packed(client, text))  # type: ignore[attr-defined]
            client.check([key])

    def claim(self, key: str, text: str) -> str:
        with self._calling() as client:
            first = client.compare_set(key, "", _packed(client, text))  # type: ignore[arg-type]
            return _unpacked(client, first)

    def new_client(self, prefix: str) -> dist.Store:
        """For one of torch's process groups, which meet through it."""
        self._try_calling()
        return dist.PrefixStore(f"{_PREFIX}/{prefix}", _clone(self._store))

    def close(self) -> None:
        """A thread that woke inside torch while Python exits would abort the process."""
        self._closed = True
        if not self._lock.acquire(timeout=0.2):
            for connection in self._connections():  # only that ends a call to a frozen store
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
            if not self._lock.acquire(timeout=1.0):
                return
        self._client = None
        self._lock.release()

    @contextlib.contextmanager
    def _calling(self) -> Iterator[dist.Store]:
        with self._lock:
            try:
                if self._closed:
                    raise ConnectionAbortedError
                if self._client is None or time.monotonic() - self._called_at > _FRESH_SECONDS:
                    self._try_calling()
                if self._client is None or any(map(_is_broken, self._connections())):
                    before = set(self._calls_to_store().values())
                    self._client = dist.PrefixStore(_PREFIX, _clone(self._store))
                    self._sockets = {
                        fd: i for fd, i in self._calls_to_store().items() if i not in before
                    }
                yield self._client
                self._called_at = time.monotonic()
            except (OSError, RuntimeError):
                self._client = None
                raise CoordinatorError("The coordinator cannot be reached.") from None

    def _try_calling(self) -> None:
        """In Python first: torch would keep trying for minutes, and print stack traces."""
        if isinstance(store := self._store, dist.TCPStore):
            socket.create_connection((store.host, store.port), _CALLING_SECONDS).close()

    def _calls_to_store(self) -> dict[int, int]:
        """Inodes by descriptor. Only those: other threads open sockets at the same time."""
        calls = {}
        for descriptor, inode in open_sockets().items():
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as copy:
                if copy.getpeername()[1:2] == (getattr(self._store, "port", None),):
                    calls[descriptor] = inode
        return calls

    def _connections(self) -> Iterator[socket.socket]:
        """Copies of the client's socket, which torch does not show."""
        for descriptor, inode in self._sockets.items():
            with contextlib.suppress(OSError):
                if os.fstat(descriptor).st_ino == inode:
                    with socket.socket(fileno=os.dup(descriptor)) as copy:
                        yield copy


def _packed(client: dist.Store, text: str) -> bytes:
    """A long text is stored in parts, and a reference takes its place, so a write stays atomic."""
    if len(value := text.encode()) <= _LONGEST_VALUE:
        return value
    name, starts = hashlib.sha256(value).hexdigest(), range(0, len(value), _LONGEST_VALUE)
    for number, start in enumerate(starts):
        if not client.check([key := f"parts/{name}/{number}"]):
            client.set(key, value[start : start + _LONGEST_VALUE])  # type: ignore[arg-type]
    return b"\xff%s %d\xff" % (name.encode(), len(starts))


def _unpacked(client: dist.Store, value: bytes) -> str:
    def whole(reference: re.Match[bytes]) -> bytes:
        name, count = reference[1].decode(), int(reference[2])
        return b"".join(client.get(f"parts/{name}/{number}") for number in range(count))

    return _REFERENCE.sub(whole, value).decode()


def _is_broken(connection: socket.socket) -> bool:
    """Between calls, nothing is due from the store."""
    with selectors.DefaultSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        return bool(selector.select(0))


def _clone(store: dist.Store) -> dist.Store:
    return store.clone()  # type: ignore[attr-defined]


def serve(listener: socket.socket) -> dist.TCPStore:
    """Hold a store on a socket of ours: left to itself, torch listens on every interface."""
    host, port = listener.getsockname()[:2]
    return dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=timedelta(seconds=START_SECONDS),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def reach(host: str, port: int, seconds: float) -> dist.TCPStore:
    route_to(host)  # torch would retry a misspelt name for minutes
    reached = []

    def call() -> None:
        with contextlib.suppress(dist.DistError):
            reached.append(dist.TCPStore(host, port, timeout=timedelta(seconds=seconds)))

    # torch's own timeout does not cover a program that accepts the call and says nothing.
    caller = threading.Thread(target=call, daemon=True)
    caller.start()
    caller.join(2 * seconds)
    if not reached:
        raise CoordinatorError(
            f"No coordinator answered at {host}:{port}. Check that it runs, that no other program "
            "has that port, and that --coordinator or MASTER_ADDR and MASTER_PORT name it."
        )
    return reached[0]


def default_group_store() -> dist.Store:
    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store
