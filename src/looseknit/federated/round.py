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
from looseknit.federated.settings import WaitSettings
from looseknit.federated.updates import MOST_EXAMPLES, shrinkage, unpack

UPDATE = "update"
"""The phase in which clients train."""
REVIEW = "review"


def clients_to_start(plan: Plan, enrolled: int, waits: WaitSettings) -> int:
    return max(waits.min_clients or enrolled // 2 + 1, plan.fewest)


def quorum_of(plan: Plan, enrolled: int, waits: WaitSettings) -> int:
    """Most of a full round's clients, unless the operator has settled for fewer."""
    if plan.privacy:  # whether one client counts must depend on the others as little as it can
        return 1
    full = min(plan.rounds.clients_per_round or enrolled, enrolled)
    return min(full // 2 + 1, waits.min_clients or full, math.ceil(waits.close_share * full - 1e-9))


class Round:
    phase: str | None = UPDATE
    """None once it is over."""
    subject = ""
    """What is added up, if not changes to the model."""

    def __init__(
        self,
        number: int,
        clients: Iterable[str],
        plan: Plan,
        layout: Layout,
        total: Total,
        quorum: int = 1,
    ) -> None:
        self.number, self.chosen, self.total = number, sorted(clients), total
        self.waiting_for, self.accepted = set(self.chosen), set[str]()
        self.failure = ""
        """Why there is no sum, if there is none."""
        self.quorum = max(quorum, plan.fewest)
        """The fewest answers that a phase is of use with."""
        self._plan, self._layout = plan, layout
        total.clear()

    @property
    def largest_answer(self) -> int:
        """In bytes."""
        layout = self._layout
        return 8 * layout.size - 4 * layout.parameters + 1024 * (64 + len(layout.entries))

    def instruction(self, client: str) -> Payload:
        place = {"round": self.number, "subject": self.subject, "phase": self.phase}
        return Payload(place | self._details(client))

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
        if self._plan.example_privacy:
            self.total.add(parts, examples)
            return
        if not isinstance(loss, float) or not math.isfinite(loss * examples):
            raise RefusedError("its loss is not a finite number")
        self.total.add(parts, examples)
        self.total.losses.append((loss, examples))

    def _next_phase(self) -> str | None:
        return None


class Review(Round):
    """Each client says whether the last model is far worse on its data than an untrained one."""

    phase = REVIEW

    def __init__(
        self, number: int, clients: list[str], plan: Plan, layout: Layout, total: Total
    ) -> None:
        super().__init__(number, clients, plan, layout, total)
        self.quorum, self.verdicts = len(clients) // 2 + 1, list[bool]()

    def _take(self, client: str, answer: Payload) -> None:
        self.verdicts.append(bool(answer.count("far_worse", 0, 1)))
