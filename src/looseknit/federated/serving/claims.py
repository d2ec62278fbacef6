"""Which process uses each token, so that two sites with one token are told."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

log = logging.getLogger(__name__)

Verdict = Literal["granted", "wait", "taken"]


@dataclass
class _Claim:
    process: str
    heard: float
    rival: str = ""
    """The last other process to ask, since the holder was heard."""
    refused: set[str] = field(default_factory=set)


class Claims:
    """A newcomer is the same site started again if the holder stays silent, and else another."""

    def __init__(self, silence: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._silence, self._clock = silence, clock
        self._claims: dict[str, _Claim] = {}

    def claim(self, client: str, process: str) -> Verdict:
        now, held = self._clock(), self._claims.get(client)
        if held and held.process == process:
            if held.rival:
                log.warning("Two sites use the token of %s. The second is refused.", client)
                held.refused.add(held.rival)
            held.heard, held.rival = now, ""
        elif held and process in held.refused:
            return "taken"
        elif held and now - held.heard < self._silence:
            held.rival = process
            return "wait"
        else:
            self._claims[client] = _Claim(process, now)
        return "granted"

    def was_contested(self, client: str) -> bool:
        return client in self._claims and bool(self._claims[client].refused)

    def release(self, client: str, process: str) -> bool:
        """Returns whether it was that process's, or nobody's."""
        if client in self._claims and self._claims[client].process != process:
            return False
        self._claims.pop(client, None)
        return True
