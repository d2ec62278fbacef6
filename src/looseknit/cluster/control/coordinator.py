"""The one place that every process of a job can find. Imports no torch.

Workers meet there at the start, newcomers and launchers look there for the members, and it breaks
a tied vote. No step, barrier or link needs it.
"""

from typing import Protocol

from looseknit.cluster.reports import LeftOutError


class CoordinatorError(LeftOutError):
    """It cannot be reached now. A later call may succeed, and a running job does not need it."""


class Coordinator(Protocol):
    """Texts by key. A call may block for as long as the coordinator is silent."""

    def read(self, key: str) -> str:
        """Empty if there is none."""

    def put(self, key: str, text: str) -> None: ...

    def append(self, key: str, text: str) -> None: ...

    def claim(self, key: str, text: str) -> str:
        """Returns the first text that the key was ever claimed with."""

    def close(self) -> None:
        """From any thread. A call that is blocked ends."""
