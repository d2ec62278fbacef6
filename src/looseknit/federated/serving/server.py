"""`fed serve`: the rounds of a federation whose clients are elsewhere."""

import logging
import os
from typing import Any

from looseknit.errors import LooseknitError, require_extra
from looseknit.federated.federation import DivergedError, Federation
from looseknit.federated.founding import Data, Founding
from looseknit.federated.messages import Payload
from looseknit.federated.options import Options
from looseknit.federated.serving.hub import Hub
from looseknit.federated.serving.tokens import Tokens
from looseknit.federated.settings import ListenSettings, WaitSettings
from looseknit.tasks.task import Task

log = logging.getLogger(__name__)

_MOST_FAILURES = 5
"""In a row."""
_ADVICE = "To go on, start the server again."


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
        out: the run folder, with the tokens. The same call on an unfinished run resumes it.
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
        hub, layout = Hub(federation.plan, tokens, chosen[WaitSettings]), federation.layout
        largest_answer = 8 * layout.size - 4 * layout.parameters + 1024 * (64 + len(layout.entries))
        _publish(federation, hub)
        routes = Routes(hub, largest_answer, listener.vouch_for)
        with serving(routes.app(), listener, listening) as url:
            log.info("Listening on %s", url)
            # A server that was killed as it ended has clients that are about to try again.
            may_return = tokens.clients() if federation.is_over else []
            try:
                _run(federation, hub)
            except DivergedError as error:
                hub.end(str(error), [])
                raise
            hub.end("", may_return)
        return federation.finish({})


def _run(federation: Federation, hub: Hub) -> None:
    failures, first, failed = 0, True, set[str]()
    while not federation.is_over:
        try:
            enrolled, present = hub.gather(everyone=first)
        except LooseknitError as error:
            raise LooseknitError(f"{error} {_ADVICE}") from None
        others = [name for name in present if name not in failed]
        present = others if len(others) > hub.plan.secure else present
        round, first = federation.open_round(enrolled, present), False
        hub.run(round, enrolled)
        if federation.conclude(round, must_save=True):
            failures, failed = 0, set()
            _publish(federation, hub)
        elif (failures := failures + 1) < _MOST_FAILURES:
            failed |= set(round.chosen) - round.accepted  # or the same would be drawn again
            log.warning("Round %d begins again: %s.", round.number, round.failure)
        else:
            raise LooseknitError(
                f"Round {round.number} failed {failures} times: {round.failure}. If clients were "
                f"late, raise --deadline; if they diverged, lower --lr. {_ADVICE}"
            )


def _publish(federation: Federation, hub: Hub) -> None:
    message = Payload({"run": hub.plan.run, "model": federation.round}, federation.learner.state)
    hub.publish(federation.round, message.encode(), federation.figures)
