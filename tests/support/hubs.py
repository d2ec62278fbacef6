"""A real hub on loopback, and a wire to it that can be read."""

import contextlib
import shutil
import socket
import threading

import pytest
from hubs import Hub

from support.workers import free_port

needs_server = pytest.mark.skipif(
    not (shutil.which("nats-server") or shutil.which("/usr/sbin/nats-server")),
    reason="needs nats-server",
)


@contextlib.contextmanager
def running_hub(folder, *options):
    with Hub(folder, f"127.0.0.1:{free_port()}", *options) as hub:
        yield hub.wait()


def at(invitation, address):
    return f"{invitation.rpartition('@')[0]}@{address}"


class Tap:
    """Passes connections on to `target`, and keeps all that crosses."""

    def __init__(self, target):
        host, port = target.split(":")
        self.captured, self._target = bytearray(), (host, int(port))
        self._listener, self._forgotten = socket.create_server(("127.0.0.1", 0)), threading.Event()
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def forget(self):
        """As a NAT does: the connections so far carry nothing more, and nobody is told."""
        old, self._forgotten = self._forgotten, threading.Event()
        old.set()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while caller := self._listener.accept()[0]:
                try:
                    ends = caller, socket.create_connection(self._target)
                except OSError:
                    caller.close()
                    continue
                for way in (ends, ends[::-1]):
                    arguments = *way, self._forgotten
                    threading.Thread(target=self._pump, args=arguments, daemon=True).start()

    def _pump(self, source, sink, forgotten):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if not forgotten.is_set():
                    self.captured += data
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
