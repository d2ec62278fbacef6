"""`fed serve`: the rounds of a federation whose clients are elsewhere."""

import logging
import os
import zlib
from typing import Any

import numpy as np

from looseknit.errors import UsageError, require_extra
from looseknit.federated.federation import Federation, UselessModelError
from looseknit.federated.founding import Data, Founding
from looseknit.federated.messages import Payload
from looseknit.federated.options import Options
from looseknit.federated.serving.hub import RESTART, Hub
from looseknit.federated.serving.surveys import tally
from looseknit.federated.serving.tokens import Tokens
from looseknit.federated.settings import ListenSettings, PrivacySettings, WaitSettings
from looseknit.federated.summed_scores import ScoreTally
from looseknit.federated.tallies import SCORES, SUMMARY
from looseknit.federated.units import norms_from
from looseknit.tasks.table.summary import summary_size
from looseknit.tasks.task import Task
from looseknit.training.evaluation import in_words

log = logging.getLogger(__name__)

_ADVICE = f"If clients were late, raise --deadline; if they diverged, lower --lr. {RESTART}"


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
        task: "image", "text", "lm", "table", "tracks", a `looseknit.Task`, or "file.py:object".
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
        threshold = chosen[PrivacySettings].secure_threshold
        if not (plan := founding.preliminary_plan(population)):
            founding.create_task()
            plan = (federation := founding.federation(population)).plan
        hub = Hub(plan, tokens, chosen[WaitSettings])
        if not plan.columns:
            publisher = _Publisher(federation, hub)
        with serving(Routes(hub, listener.vouch_for).app(), listener, listening) as url:
            log.info("Listening on %s", url)
            if plan.columns:
                federation = _agree(founding, hub, summary_size(plan.columns), threshold)
                publisher = _Publisher(federation, hub)
            if was_finished := federation.journal.is_finished:
                summary = federation.journal.folder.read_summary()
            else:
                try:
                    verdicts = _train(federation, hub, publisher, first=not plan.columns)
                    summary = federation.finish(
                        _summed_scores(federation, hub, threshold), verdicts
                    )
                except UselessModelError as error:
                    hub.end(str(error), awaited=set())
                    raise
            _hand_out(federation, hub, was_finished)
        return summary


def _agree(founding: Founding, hub: Hub, size: int, threshold: float | None) -> Federation:
    """A table's scaling and categories come from the sites' summaries."""
    summaries = tally(hub, SUMMARY, size, threshold, compares_units=bool(hub.plan.unit_tolerance))
    try:
        founding.create_task(summaries)
        federation = founding.federation(len(hub.tokens.clients()))
    except UsageError:  # whose message may quote the server's own rows
        hub.end("The table does not suit the server's options or data.", awaited=set())
        raise
    return federation


def _summed_scores(federation: Federation, hub: Hub, threshold: float | None) -> dict[str, float]:
    if not hub.plan.sums_scores:
        return {}
    scores = ScoreTally(federation.learner)
    figures = scores.figures(np.sum(tally(hub, SCORES, scores.size, threshold), axis=0))
    log.info("On the sites' held-out rows: %s.", in_words(figures))
    return {f"sites_{name}": value for name, value in figures.items()}


class _Publisher:
    """The frozen parameters go apart from the rest, so that each client fetches them once."""

    def __init__(self, federation: Federation, hub: Hub) -> None:
        self._federation, self._hub, self._checksum = federation, hub, 0
        self.publish()

    def publish(self) -> None:
        federation, hub = self._federation, self._hub
        changing = dict(federation.learner.state)
        frozen = {name: changing.pop(name) for name in federation.plan.frozen if name in changing}
        if not hub.frozen or federation.own:  # a model may change its own, as it trains here
            hub.frozen = Payload({}, frozen).encode()
            self._checksum = zlib.crc32(hub.frozen)
        fields = {"run": hub.plan.run, "model": federation.round, "frozen": self._checksum}
        hub.norms, hub.counted = federation.norms, dict(federation.counted)
        hub.publish(federation.round, Payload(fields, changing).encode(), federation.figures)
        hub.plan = federation.plan  # last: a site that has this plan expects a model


def _train(federation: Federation, hub: Hub, publisher: _Publisher, first: bool) -> list[bool]:
    """Returns the clients' verdicts on the model, if the server has no data to judge it by."""
    contributors = list[str]()
    while not federation.is_over:
        (enrolled, present), first = hub.gather(everyone=first), False
        is_survey = hub.plan.votes_on_units and not federation.norms
        round = (federation.open_survey if is_survey else federation.open_round)(enrolled, present)
        hub.run(round)
        if is_survey and not round.failure:
            hub.norms = federation.norms = norms_from(round.total, hub.plan.rounds)
            continue
        if not round.failure:
            federation.counted |= dict.fromkeys(round.accepted, round.number)
        hub.note_absences(round, enrolled)
        if not is_survey and federation.conclude(round, must_save=True):
            contributors = sorted(round.accepted)
            publisher.publish()
            continue
        federation.note_failure(round, _ADVICE)
        if not federation.round:  # sites may come back with their units mended
            hub.norms = federation.norms = None
    while not federation.probes and not hub.plan.is_private:
        review = federation.open_review(contributors or hub.gather(everyone=False)[1])
        hub.run(review)
        if not review.failure:
            return review.verdicts
        federation.note_failure(review, _ADVICE)
        contributors = []
    return []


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
