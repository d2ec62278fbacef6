"""A round as the server sees it, whether its clients are simulated or remote.

In each phase, every expected client is given an instruction and may answer once.
"""

import math
from collections.abc import Iterable
from typing import Any

from looseknit.federated.aggregation import Total
from looseknit.federated.layout import Layout
from looseknit.federated.messages import Payload, RefusedError
from looseknit.federated.plan import Plan
from looseknit.federated.updates import MOST_EXAMPLES, shrinkage, unpack

UPDATE = "update"
"""The phase in which clients train."""


class Round:
    phase: str | None = UPDATE
    """None once it is over."""

    def __init__(
        self, number: int, clients: Iterable[str], plan: Plan, layout: Layout, total: Total
    ) -> None:
        self.number, self.chosen, self.total = number, sorted(clients), total
        self.waiting_for, self.accepted = set(self.chosen), set[str]()
        self.failure = ""
        """Why there is no sum, if there is none."""
        self._plan, self._layout = plan, layout
        total.clear()

    @property
    def quorum(self) -> int:
        """The fewest answers that a phase is of use with."""
        return 1

    def instruction(self, client: str) -> Payload:
        return Payload({"round": self.number, "phase": self.phase} | self._details(client))

    def accept(self, client: str, sent: Payload | bytes) -> None:
        """A client whose answer is refused is out of the round, and nothing of it has counted."""
        self.waiting_for.remove(client)
        answer = Payload.decode(sent) if isinstance(sent, bytes) else sent
        if reason := answer.fields.get("withdrawn"):
            raise RefusedError(f"it withdrew, saying {str(reason)[:200]!r}")
        self._take(client, answer)
        self.accepted.add(client)

    def close_phase(self) -> None:
        """Those that have not answered are out."""
        if len(self.accepted) < self.quorum:
            self.failure = f"{len(self.accepted)} clients answered, and it needs {self.quorum}"
        self.phase = None if self.failure else self._next_phase()
        self.waiting_for = set()
        if self.phase:
            self.waiting_for, self.accepted = self.accepted, set()

    def _details(self, client: str) -> dict[str, Any]:
        return {}

    def _take(self, client: str, answer: Payload) -> None:
        parts = unpack(answer, self._layout, sparse=bool(self._plan.rounds.sparse))
        if privacy := self._plan.privacy:  # the bound must not rest on the client's word
            self.total.add(parts, shrinkage(parts, privacy.clip))
            return
        examples, loss = answer.count("examples", 1, MOST_EXAMPLES), answer.fields.get("loss")
        if not isinstance(loss, float) or not math.isfinite(loss * examples):
            raise RefusedError("its loss is not a finite number")
        self.total.add(parts, examples)
        self.total.loss = (self.total.loss or 0.0) + loss * examples

    def _next_phase(self) -> str | None:
        return None
