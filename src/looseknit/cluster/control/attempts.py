"""Tells one of torchrun's attempts at a job from the last, whose keys are still in its store.

Its count of restarts will not do: a host counts only its own failures. So each worker that comes
begins a new roll, and all sign the latest. Only the living can, and only the last roll fills.
"""

import uuid

from looseknit.cluster.control.coordinator import Coordinator

_FILLED = "attempted"


class AttemptRoll:
    def __init__(self, coordinator: Coordinator, job: str, rank: int, size: int) -> None:
        self.missing = set(range(size))
        self._coordinator, self._key, self._rank, self._size = (
            coordinator,
            f"{job}/roll",
            rank,
            size,
        )
        self._signed = ""

    def sign(self) -> str:
        """Returns the attempt's name once every worker has signed, and until then nothing."""
        coordinator = self._coordinator
        if not self._signed:
            coordinator.put(self._key, uuid.uuid4().hex[:12])
        if (roll := coordinator.read(self._key)) != self._signed:
            coordinator.append(f"{self._key}/{roll}", f"{self._rank}\n")
            self._signed = roll
        signers = map(int, coordinator.read(f"{self._key}/{roll}").split())
        self.missing = set(range(self._size)).difference(signers)
        if self.missing:
            return ""
        coordinator.put(_FILLED, roll)
        return roll


def was_attempted(coordinator: Coordinator) -> bool:
    """The same for all who ask before they sign."""
    return bool(coordinator.read(_FILLED))
