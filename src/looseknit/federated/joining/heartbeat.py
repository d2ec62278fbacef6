"""Keeps a client present while it trains, and learns if its work is no longer wanted."""

import contextlib
import logging
import threading

from looseknit.errors import LooseknitError
from looseknit.federated.joining.connection import Connection

log = logging.getLogger(__name__)


class SupersededError(Exception):
    """The round has gone on without this client."""


class ClientHeartbeat:
    def __init__(self, connection: Connection) -> None:
        self.step = ""
        """That of the work in hand."""
        self._connection, self._unwanted, self._stop = connection, "", threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)

    def start(self) -> None:
        """Unless it has been."""
        if not self._thread.ident:
            self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        if self._thread.ident:
            self._thread.join(1)

    def check(self) -> None:
        if self.step and self.step == self._unwanted:
            raise SupersededError

    def _beat(self) -> None:
        pause, was_shared = 0.0, False
        while not self._stop.wait(pause):
            step, pause = self.step, max(pause, 0.25)
            with contextlib.suppress(
                LooseknitError, KeyError, TypeError
            ):  # the main thread says why
                answer = self._connection.ask("step", step=step)
                pause = min(max(answer["again"], 0.1), 60)
                self._unwanted = "" if answer["wanted"] else step
                if answer["shared"] and not was_shared:
                    log.warning("Another site has tried this site's token. Tell the operator.")
                    was_shared = True
