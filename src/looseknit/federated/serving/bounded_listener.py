"""A listening socket that never accepts more connections than the process has descriptors for."""

import contextlib
import errno
import logging
import math
import socket
import time
from typing import Any

from looseknit.cluster.descriptors import raise_limit
from looseknit.errors import UsageError

log = logging.getLogger(__name__)

GRACE_SECONDS = 5.0
"""For a new connection to show a token, before it may have to make room."""
_RESERVED = 64  # for checkpoints, tokens, logs, the server's own data and its libraries
_MOST_DESCRIPTORS = 1 << 20
_FOR_EACH_CLIENT = 2  # its work, and its heartbeat
_SECONDS_BETWEEN_NOTES = 60.0
_REMEDY = "Raise the hard limit of open files: ulimit -Hn, or systemd's LimitNOFILE."


def room_for_connections() -> int:
    """It raises the process's limit as far as it may. Each connection may spool an upload."""
    return max(raise_limit(_MOST_DESCRIPTORS) - _RESERVED, 0) // 2


class BoundedListener(socket.socket):
    """When it is full, connections that have shown no token make room. Failing that a newcomer is
    turned away, and a client then tries again. Only the server's thread uses it."""

    def __init__(self, family: int, kind: int, protocol: int, room: int) -> None:
        super().__init__(family, kind, protocol)
        self._room, self._noted_at = room, -math.inf
        self._open: dict[tuple[str, int], tuple[socket.socket, float]] = {}
        """By address, each with the time from which it may have to make room."""
        self._swept_to = 0

    def require_room(self, clients: int) -> None:
        if _FOR_EACH_CLIENT * clients > self._room:
            raise UsageError(
                f"{clients} clients have tokens, and this process may open files for "
                f"{self._room // _FOR_EACH_CLIENT}. {_REMEDY}"
            )

    def vouch_for(self, address: tuple[str, int]) -> None:
        if address in self._open:
            self._open[address] = self._open[address][0], math.inf

    def accept(self) -> tuple[socket.socket, Any]:
        """To asyncio, a BlockingIOError means that nobody is there just now."""
        if len(self._open) >= min(self._room, 2 * self._swept_to):
            self._open = {at: held for at, held in self._open.items() if held[0].fileno() >= 0}
            self._swept_to = len(self._open)
        if (is_full := len(self._open) >= self._room) and self._evict_strangers():
            raise BlockingIOError  # until the server has closed them
        try:
            connection, address = super().accept()
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
            self._note(error.strerror or "")
            time.sleep(0.05)  # the socket stays readable
            raise BlockingIOError from None  # or asyncio logs a traceback for each that waits
        if is_full:
            connection.close()
            self._note(f"All {self._room} connections are in use")
            raise BlockingIOError
        self._open[address[:2]] = connection, time.monotonic() + GRACE_SECONDS
        return connection, address

    def _evict_strangers(self) -> bool:
        now = time.monotonic()
        strangers = [connection for connection, since in self._open.values() if since <= now]
        for connection in strangers:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        return bool(strangers)

    def _note(self, cause: str) -> None:
        if (now := time.monotonic()) - self._noted_at >= _SECONDS_BETWEEN_NOTES:
            log.warning("%s, so newcomers must try again. %s", cause, _REMEDY)
            self._noted_at = now
