"""Keeps our sockets out of forked processes, where they would outlive this worker.

torch does not say which sockets are gloo's, so they are taken to be the TCP ones that appear while
it connects.
"""

import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_ours: dict[int, int] = {}
_before_connecting: dict[object, set[int]] = {}


def hide_from_forks(own: socket.socket) -> None:
    _ours[own.fileno()] = os.fstat(own.fileno()).st_ino


@contextmanager
def hidden_from_forks() -> Iterator[None]:
    key = object()
    _before_connecting[key] = before = set(open_sockets().values())
    try:
        yield
    finally:
        _ours.update({fd: inode for fd, inode in open_sockets().items() if inode not in before})
        del _before_connecting[key]


def open_sockets() -> dict[int, int]:
    """Inodes by descriptor."""
    found = {}
    for name in os.listdir("/dev/fd"):  # noqa: PTH208
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(int(name))).st_mode):
                found[int(name)] = status.st_ino
    return found


def _let_go() -> None:
    for descriptor, inode in open_sockets().items() if _ours or _before_connecting else ():
        is_new = any(inode not in before for before in _before_connecting.values())
        if is_new or _ours.get(descriptor) == inode:
            with socket.socket(fileno=os.dup(descriptor)) as copy, open(os.devnull) as null:  # noqa: PTH123
                if copy.family != socket.AF_UNIX:
                    # Not closed: its number would be reused, under an object that still has it.
                    os.dup2(null.fileno(), descriptor, inheritable=False)
    _ours.clear()
    _before_connecting.clear()


os.register_at_fork(after_in_child=_let_go)
