"""A client's answers in a round, whether it is simulated or remote."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from looseknit.federated.layout import Layout
from looseknit.federated.messages import Payload, RefusedError
from looseknit.federated.plan import Plan, survey_terms
from looseknit.federated.round import UPDATE
from looseknit.federated.updates import Update, pack, require_finite, shrinkage


class Site:
    def __init__(self, plan: Plan, layout: Layout, examples: int) -> None:
        self._plan, self._layout, self._examples = plan, layout, examples
        if plan.secure:
            from looseknit.federated.privacy.secure_client import SecureClient

            self._secure = SecureClient(layout, 1 if plan.privacy else examples, plan.fewest)

    def answer(self, instruction: Payload, train: Callable[[], Update]) -> Payload:
        """Only the plan that the client agreed to decides what leaves it."""
        try:
            if self._plan.secure:
                return self._secure.answer(instruction, lambda: self._bounded(train()).change)
            if instruction.fields.get("phase") != UPDATE:
                raise RefusedError("the phase is unknown")
            update = self._bounded(train())
        except RefusedError as error:
            return Payload({"withdrawn": str(error)})
        told: dict[str, Any] = {"examples": self._examples}
        told |= {} if self._plan.is_private else {"loss": update.loss}
        tensors = pack(update.change, self._layout, self._plan.rounds.sparse)
        return Payload({} if self._plan.privacy else told, tensors)

    def _bounded(self, update: Update) -> Update:
        if not (privacy := self._plan.privacy):
            return update
        require_finite(parts := self._layout.parts(update.change))
        factor = shrinkage(parts, privacy.clip * (1 - 1e-6))  # rounding must not pass the clip
        return update._replace(change=update.change * factor)


class Respondent:
    """A site in a survey, where each counts once."""

    def __init__(self, plan: Plan, layout: Layout, numbers: Callable[[], Tensor]) -> None:
        self._site, self._numbers = Site(survey_terms(plan), layout, examples=1), numbers

    def answer(self, instruction: Payload) -> Payload:
        return self._site.answer(instruction, lambda: Update(self._numbers(), 1, 0.0))
