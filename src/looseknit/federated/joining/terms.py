"""What a client checks before it takes part: the protocol, its terms, and its task."""

import logging
from typing import Any

from pydantic import ValidationError

from looseknit.errors import UsageError, quoted, require_extra
from looseknit.federated.plan import PROTOCOL, Plan
from looseknit.federated.settings import SiteSettings
from looseknit.federated.task_digest import differences, digest_of
from looseknit.tasks.task import FullTask

log = logging.getLogger(__name__)


def agreed_plan(told: dict[str, Any], terms: SiteSettings) -> Plan:
    try:
        if told.get("protocol") != PROTOCOL:
            raise UsageError(
                "The server speaks another protocol. Install its version of looseknit."
            )
        plan = Plan.model_validate(told)
    except ValidationError as error:
        place = str(error.errors()[0]["loc"] or "plan")
        raise UsageError(
            f"The server's {quoted(place)} is not understood here. "
            "Install its version of looseknit."
        ) from None
    require_extra("federated", *["Crypto"] * plan.secure, *["opacus"] * plan.is_private)
    if not plan.secure:
        if terms.require_secure or terms.min_clients:
            raise UsageError("The server does not use secure aggregation, so nothing was sent.")
        log.warning("The server does not use secure aggregation: it sees this site's updates.")
    if plan.fewest < (terms.min_clients or 0):
        raise UsageError(f"The server would open sums of {plan.fewest} sites, so nothing was sent.")
    # Under privacy by example, the site's ledger works it out.
    if (
        terms.max_epsilon
        and not plan.example_privacy
        and (spent := _most_epsilon(plan)) > terms.max_epsilon
    ):
        how = (
            f"would spend ε = {spent:.3g}" if plan.privacy else "does not use differential privacy"
        )
        raise UsageError(f"The server {how}, so nothing was sent.")
    return plan


def require_same_task(task: FullTask, plan: Plan) -> None:
    if names := differences(digest_of(task), plan.digest):
        raise UsageError(
            f"This site's task is not the server's: they differ in {quoted(', '.join(names))}. "
            "Use a true copy, or if the difference is meant, add --trust-task."
        )


def require_same_shapes(ours: dict[str, str], theirs: dict[str, str]) -> None:
    for name in (name for name in ours | theirs if ours.get(name) != theirs.get(name)):
        raise UsageError(
            f"This site's model is not the server's: {quoted(name)} is {ours.get(name, 'absent')} "
            f"here, and {quoted(theirs.get(name, 'absent'))[1:-1]} there. Use the same task."
        )


def _most_epsilon(plan: Plan) -> float:
    """Worked out here, and at the usual delta, which the server cannot loosen."""
    if not (privacy := plan.privacy):
        return float("inf")
    from looseknit.federated.privacy.accounting import DEFAULT_DELTA, most_epsilon

    return most_epsilon(privacy, plan.rounds.rounds, DEFAULT_DELTA)
