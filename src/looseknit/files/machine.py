"""Telling processes of this machine from those of another, or of another container."""

import contextlib
import functools
import socket
import zlib
from pathlib import Path


@functools.cache
def machine_id(namespace: str) -> str:
    """The same for processes that share Linux's namespace of that kind, such as "pid" or "net"."""
    place = socket.gethostname()
    with contextlib.suppress(OSError):
        place += str(Path("/proc/self/ns", namespace).readlink())
        place += Path("/proc/sys/kernel/random/boot_id").read_text()
    return f"{zlib.crc32(place.encode()):08x}"
