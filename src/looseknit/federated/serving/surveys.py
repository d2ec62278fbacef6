"""Rounds that add up something other than updates."""

import numpy as np
from numpy.typing import NDArray

from looseknit.errors import LooseknitError
from looseknit.federated.aggregation import create_total
from looseknit.federated.federation import MOST_FAILURES, create_round
from looseknit.federated.layout import Layout
from looseknit.federated.plan import survey_terms
from looseknit.federated.round import Round, quorum_of
from looseknit.federated.safeguards import MOST_CLIENTS
from looseknit.federated.serving.hub import Hub
from looseknit.federated.tallies import from_sum, tally_layout
from looseknit.federated.units import SURVEY, ballot_layout, norms_from


def tally(
    hub: Hub, subject: str, size: int, threshold: float | None, compares_units: bool = False
) -> list[NDArray[np.int64]]:
    """The sum of the sites' numbers, or under a robust aggregate each site's.

    If it `compares_units`, a site in others leaves first.
    """
    for attempt in range(MOST_FAILURES):
        enrolled, present = hub.gather(everyone=not attempt and hub.model[0] < 0)
        if compares_units:
            hub.norms = None  # sites may have come back with their units mended
            if (round := _run(hub, SURVEY, ballot_layout(), enrolled, present, threshold)).failure:
                continue
            hub.norms = norms_from(round.total, hub.plan.rounds)
        round = _run(hub, subject, tally_layout(size), enrolled, present, threshold)
        if not round.failure:
            return [from_sum(term) for term in round.total.terms()]
    raise LooseknitError(
        f"The sites' {round.subject} could not be added up: {round.failure}. See why in the "
        "server's log, and start it again."
    )


def _run(
    hub: Hub,
    subject: str,
    layout: Layout,
    enrolled: list[str],
    present: list[str],
    threshold: float | None,
) -> Round:
    plan, chosen = survey_terms(hub.plan), present[: MOST_CLIENTS if hub.plan.secure else None]
    quorum = min(quorum_of(plan, len(enrolled), hub.waits), len(chosen))
    total = create_total(layout, hub.plan.rounds)
    round = create_round(hub.model[0] + 1, chosen, plan, layout, total, quorum, threshold)
    round.subject = subject
    hub.run(round)
    return round
