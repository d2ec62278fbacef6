"""What a client checks before it takes part: the protocol, its terms, and the model's shapes."""

from typing import Any

from pydantic import ValidationError

from looseknit.errors import UsageError, quoted, require_extra
from looseknit.federated.plan import PROTOCOL, Plan
from looseknit.federated.settings import SiteSettings


def agreed_plan(told: dict[str, Any], terms: SiteSettings) -> Plan:
    try:
        if told.get("protocol") != PROTOCOL:
            raise UsageError(
                "The server speaks another protocol. Install its version of looseknit."
            )
        plan = Plan.model_validate(told)
    except ValidationError as error:
        raise UsageError(
            f"The server's {quoted(str(error.errors()[0]['loc']))} is not understood here. "
            "Install its version of looseknit."
        ) from None
    if plan.secure or terms.max_epsilon:
        require_extra("federated", "Crypto", "opacus")
    if terms.require_secure and not plan.secure:
        raise UsageError("The server does not use secure aggregation, so nothing was sent.")
    if terms.max_epsilon and (spent := _most_epsilon(plan)) > terms.max_epsilon:
        how = (
            f"would spend ε = {spent:.3g}" if plan.privacy else "does not use differential privacy"
        )
        raise UsageError(f"The server {how}, so nothing was sent.")
    return plan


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
    from looseknit.federated.privacy.accounting import DEFAULT_DELTA, affordable_rounds, epsilon

    return epsilon(privacy, affordable_rounds(privacy, plan.rounds.rounds), DEFAULT_DELTA)
