"""Says why the first run is slow."""

import functools
import logging
from typing import Any

from numba.core import event

log = logging.getLogger(__name__)


class _Notice(event.Listener):  # type: ignore[misc]
    _given = False

    def on_start(self, compiling: Any) -> None:
        module = str(compiling.data["dispatcher"].py_func.__module__)
        if not self._given and module.startswith("looseknit."):
            self._given = True
            log.info("Compiling for this CPU, which takes up to a minute. Later runs reuse it.")

    def on_end(self, compiling: Any) -> None:
        pass


@functools.cache
def announce_compiling() -> None:
    event.register("numba:compile", _Notice())
