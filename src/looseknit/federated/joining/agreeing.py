"""A site's part in agreeing on a table's scaling and categories, before there is a model."""

from looseknit.errors import LooseknitError
from looseknit.federated.joining.exchange import Exchange
from looseknit.federated.joining.record import Record
from looseknit.federated.messages import Payload, RefusedError
from looseknit.federated.plan import NO_MODEL, Plan
from looseknit.federated.site import Respondent
from looseknit.federated.tallies import SUMMARY, as_update, tally_layout
from looseknit.federated.units import SURVEY, TableScales, ballot_layout
from looseknit.tasks.table.summary import Summary


def agree(exchange: Exchange, record: Record, plan: Plan, summary: Summary, source: str) -> None:
    """Returns when the server has another plan."""
    assert plan.columns
    scales = TableScales(summary, plan.columns)
    respondents = {
        SURVEY: Respondent(plan, ballot_layout(), scales.votes),
        SUMMARY: Respondent(plan, tally_layout(len(summary)), lambda: as_update(summary)),
    }

    def turn() -> bool:
        notice = exchange.connection.ask("work", seen=NO_MODEL)
        if (notice.get("run"), notice.get("model")) != (plan.run, NO_MODEL):
            return False
        exchange.leave_if_failed(notice, record)
        if notice.get("norms"):
            with exchange.leaving_on_a_mistake("units"):
                scales.require_like(notice["norms"], plan.unit_tolerance, source)
        if "step" in notice:
            if not (respondent := respondents.get(str(notice.get("subject")))):
                raise RefusedError("it asks for more than its plan said")
            exchange.answer(Payload(notice), 0, lambda: respondent.answer(Payload(notice)), record)
        return True

    exchange.heartbeat.start()
    try:
        while exchange.connection.persistently(turn):
            pass
    except RefusedError as error:
        raise LooseknitError(f"The server cannot be followed: {error}.") from None
