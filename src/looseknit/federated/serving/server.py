"""`fed serve`: the rounds of a federation whose clients are elsewhere."""

import logging
import os
import zlib
from typing import Any

from looseknit.errors import LooseknitError, require_extra
from looseknit.federated.federation import Federation, UselessModelError
from looseknit.federated.founding import Data, Founding
from looseknit.federated.layout import Layout
from looseknit.federated.messages import Payload
from looseknit.federated.options import Options
from looseknit.federated.serving.hub import Hub
from looseknit.federated.serving.tokens import Tokens
from looseknit.federated.settings import ListenSettings, WaitSettings
from looseknit.federated.units import medians, survey_terms
from looseknit.tasks.task import Task

log = logging.getLogger(__name__)

_RESTART = "To go on, start the server again."
_ADVICE = f"If clients were late, raise --deadline; if they diverged, lower --lr. {_RESTART}"


def serve(
    task: str | Task,
    data: Data = None,
    *,
    out: str | os.PathLike[str],
    val: Data = None,
    config: str | None = None,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Run a federation's server until its last round. Returns the run's summary.

    Args:
        task: "image", "text", "lm", "tracks", a `looseknit.Task`, or "file.py:object".
        data: the server's own paths or dataset, which it trains on after each round.
        out: the run folder, with the tokens. The same call on an unfinished run resumes it, and
            on a finished one hands the model to the clients that lack it.
        val: paths or a dataset, to score each round's model on.
        config: a TOML file of options, or the name of a recipe.
        overwrite: replace the run that is in `out`.
        options: those of `looseknit fed serve`, such as `port=8470`.
    """
    require_extra("federated", "starlette", "uvicorn")
    from looseknit.federated.serving.listening import bound, serving
    from looseknit.federated.serving.routes import Routes

    chosen, tokens = Options.of("serve", options, config), Tokens(out)
    founding, listening = Founding("serve", task, chosen, out), chosen[ListenSettings]
    with bound(listening) as listener, founding.begun([], data, val, overwrite):
        listener.require_room(population := len(tokens.clients()))
        federation = founding.federation(population)
        hub = Hub(federation.plan, tokens, chosen[WaitSettings])
        layouts = federation.layout, survey_terms(federation.plan)[1]
        largest = max(map(_largest_answer, layouts[: 1 + bool(hub.plan.unit_tolerance)]))
        publisher = _Publisher(federation, hub)
        routes = Routes(hub, largest, listener.vouch_for)
        with serving(routes.app(), listener, listening) as url:
            log.info("Listening on %s", url)
            if was_finished := federation.journal.is_finished:
                summary = federation.journal.folder.read_summary()
            else:
                try:
                    summary = federation.finish({}, _train(federation, hub, publisher))
                except UselessModelError as error:
                    hub.end(str(error), awaited=set())
                    raise
            _hand_out(federation, hub, was_finished)
        return summary


def _largest_answer(layout: Layout) -> int:
    return 8 * layout.size - 4 * layout.parameters + 1024 * (64 + len(layout.entries))


class _Publisher:
    """The frozen parameters go apart from the rest, so that each client fetches them once."""

    def __init__(self, federation: Federation, hub: Hub) -> None:
        self._federation, self._hub, self._checksum = federation, hub, 0
        self.publish()

    def publish(self) -> None:
        federation, hub = self._federation, self._hub
        changing = dict(federation.learner.state)
        frozen = {name: changing.pop(name) for name in hub.plan.frozen if name in changing}
        if not hub.frozen or federation.own:  # a model may change its own, as it trains here
            hub.frozen = Payload({}, frozen).encode()
            self._checksum = zlib.crc32(hub.frozen)
        fields = {"run": hub.plan.run, "model": federation.round, "frozen": self._checksum}
        hub.norms = federation.norms
        hub.publish(federation.round, Payload(fields, changing).encode(), federation.figures)


def _train(federation: Federation, hub: Hub, publisher: _Publisher) -> list[bool]:
    """Returns the clients' verdicts on the model, if the server has no data to judge it by."""
    first, contributors = True, list[str]()
    while not federation.is_over:
        (enrolled, present), first = _gather(hub, everyone=first), False
        is_survey = hub.plan.unit_tolerance and not federation.norms
        round = (federation.open_survey if is_survey else federation.open_round)(enrolled, present)
        hub.run(round)
        if is_survey and not round.failure:
            hub.norms = federation.norms = medians(round.total.sum)
            continue
        hub.note_absences(round, enrolled)
        if not is_survey and federation.conclude(round, must_save=True):
            contributors = sorted(round.accepted)
            publisher.publish()
            continue
        federation.note_failure(round, _ADVICE)
        if not federation.round:  # sites may come back with their units mended
            hub.norms = federation.norms = None
    while not federation.probes and not hub.plan.privacy:
        review = federation.open_review(contributors or _gather(hub, everyone=False)[1])
        hub.run(review)
        if not review.failure:
            return review.verdicts
        federation.note_failure(review, _ADVICE)
        contributors = []
    return []


def _gather(hub: Hub, everyone: bool) -> tuple[list[str], list[str]]:
    try:
        return hub.gather(everyone)
    except LooseknitError as error:
        raise LooseknitError(f"{error} {_RESTART}") from None


def _hand_out(federation: Federation, hub: Hub, again: bool) -> None:
    journal = federation.journal
    lacking = set(hub.tokens.clients()) - journal.delivered()
    if again:
        log.info("This run has finished. Handing its model to %s.", _listed(lacking) or "any site")
    try:
        hub.end("", lacking if again else set(), hub.waits.timeout * (again and not lacking))
    finally:
        journal.note_delivered(hub.delivered)
    if lacking := lacking - hub.delivered:
        log.warning(
            "The model has not reached %s. To hand it out, run the same command again.",
            _listed(lacking),
        )


def _listed(names: set[str]) -> str:
    return ", ".join(sorted(names)[:20])
