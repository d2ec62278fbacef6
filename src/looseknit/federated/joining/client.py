"""`fed join`: a site that trains on its own data whenever the server asks."""

import contextlib
import hashlib
import json
import logging
import os
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from pydantic import ValidationError

from looseknit.cluster.devices import choose_device
from looseknit.errors import LooseknitError, UsageError
from looseknit.federated.founding import Data, as_examples, paths_in
from looseknit.federated.joining.connection import Connection, DeclinedError, UnreachableError
from looseknit.federated.joining.heartbeat import ClientHeartbeat, SupersededError
from looseknit.federated.joining.terms import agreed_plan, require_same_shapes
from looseknit.federated.journal import write_model
from looseknit.federated.layout import State, load_state, shapes_of
from looseknit.federated.local import Learner
from looseknit.federated.messages import Payload, RefusedError
from looseknit.federated.options import Options
from looseknit.federated.serving.tokens import name_in
from looseknit.federated.settings import SiteSettings
from looseknit.federated.site import Site
from looseknit.federated.updates import Update
from looseknit.files.paths import append
from looseknit.runs.folder import RunFolder
from looseknit.runs.session import Session
from looseknit.tasks.registry import restore_task
from looseknit.tasks.settings import ReadingSettings
from looseknit.tasks.task import Examples, Task, in_brief
from looseknit.training.evaluation import in_words

log = logging.getLogger(__name__)


def join(
    url: str,
    data: Data,
    *,
    token: str,
    task: str | Task | None = None,
    val: Data = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **options: Any,
) -> str:
    """Train as a client of a federation until its run ends. Returns the folder with the model.

    Args:
        url: the server's.
        data: this site's paths or dataset.
        token: what `create_token` gave.
        task: this site's copy of a user's own task, or "file.py:object".
        val: paths or a dataset, to score each global model on. The scores stay here.
        out: the folder for the model, the scores and the log of what was sent. Default: site-NAME.
        overwrite: replace another run that is in `out`.
        options: those of `looseknit fed join`, such as `ca_file="ca.pem"`.
    """
    chosen = Options(options, [SiteSettings, ReadingSettings])
    if not (name := name_in(token)):
        raise UsageError("That is not a token. Give the whole line that `fed token` printed.")
    terms, folder = chosen[SiteSettings], RunFolder.at(out or f"site-{name}")
    with contextlib.closing(Connection(url, token, terms.ca_file, terms.patience)) as connection:
        plan = agreed_plan(connection.persistently(lambda: connection.ask("plan")), terms)
        try:
            full = restore_task(plan.task, plan.files.__getitem__, task)
        except (ValidationError, KeyError):
            raise UsageError("The server's task is not understood. Install its version.") from None
        full.use_options(chosen[ReadingSettings].model_dump(exclude_none=True))
        heartbeat, device = ClientHeartbeat(connection), choose_device(terms.device)
        learner = Learner(full, full.build_model().to(device), plan, heartbeat.check)
        require_same_shapes(shapes_of(learner.state), plan.shapes)
        if not (examples := as_examples(data, "Python", full.read_training)):
            raise UsageError("Give this site's data.")
        scored = as_examples(val, "Python", lambda paths: full.read(paths, labelled=True))
        scored = scored or full.read_held_out(paths_in(data))
        session = Session(folder, {"fed": "join", "run": plan.run})
        with session.locked(), heartbeat.beating():
            session.overwrite = overwrite and not session.unfinished()
            session.find_run()
            session.id = plan.run
            session.begin(full.describe(), {}, full.files())
            log.info("Joined %s as %s, with %s.", url, name, in_brief(examples))
            _Client(connection, heartbeat, learner, examples, scored, session).run()
    return str(folder.path)


@dataclass
class _Client:
    connection: Connection
    heartbeat: ClientHeartbeat
    learner: Learner
    examples: Examples
    val: Examples | None
    session: Session

    def __post_init__(self) -> None:
        self._plan, self._seen = self.learner.plan, -1
        self._site = Site(self._plan, self.learner.layout, len(self.examples))
        self._global: tuple[int, State] = (-1, {})
        self._figures: dict[str, Any] = {}
        # Kept, so that neither a failed upload nor a restarted round means doing it again.
        self._trained: tuple[int, Update] | None = None
        self._answer: tuple[str, Payload] | None = None

    def run(self) -> None:
        while not (ending := self.connection.persistently(self._turn)):
            pass
        with contextlib.suppress(UnreachableError):
            self.connection.ask("goodbye", "POST")
        if failure := ending.get("failure"):
            raise LooseknitError(f"The server has given up: {str(failure)[:300]!r}")

    def _turn(self) -> dict[str, Any] | None:
        """Returns the last notice."""
        notice = self.connection.ask("work", seen=self._seen)
        try:
            if notice.get("run") != self._plan.run:
                raise RefusedError("it has begun another run, which must be joined anew")
            done = Payload(notice).count("model", 0, self._plan.rounds.rounds)
            if self.val:
                self._fetch(done)
            if "step" in notice:
                self._work(Payload(notice), done)
            elif notice.get("ended") and not notice.get("failure"):
                load_state(self.learner.state, self._fetch(done))
                write_model(self.session, self.learner.model, {"round": done} | self._figures)
        except RefusedError as error:
            raise LooseknitError(f"The server cannot be followed: {error}.") from None
        except SupersededError:
            log.warning("Round %d went on without this site.", done + 1)
        finally:
            self.heartbeat.step = ""
        self._seen = done
        return notice if notice.get("ended") else None

    def _work(self, instruction: Payload, done: int) -> None:
        round, step = done + 1, str(instruction.fields["step"])
        if not self._answer or self._answer[0] != step:
            self.heartbeat.step = step
            if instruction.fields.get("phase") == "update":
                self._fetch(done)  # first, for a failure to connect must not cost the round's keys
                if self._global[0] != done:
                    raise SupersededError
            self._answer = step, self._site.answer(instruction, lambda: self._train(round))
        answer = self._answer[1]
        self._note_sending(round, instruction, answer, body := answer.encode())
        try:
            self.connection.request("answer", 1 << 16, "POST", body, round=round, step=step)
        except DeclinedError as error:
            log.warning("Round %d: this site is refused: %s.", round, error)

    def _train(self, round: int) -> Update:
        if not self._trained or self._trained[0] != round:
            self._trained = None
            self._trained = round, self.learner.update(self._global[1], self.examples, round)
            log.info(
                "Round %d/%d: loss %.4f", round, self._plan.rounds.rounds, self._trained[1].loss
            )
        return self._trained[1]

    def _fetch(self, done: int) -> State:
        """The global model after so many rounds, or a later one. Each is scored once."""
        if self._global[0] != done:
            most = sum(tensor.nbytes + 1024 for tensor in self.learner.state.values()) + (1 << 16)
            model = Payload.decode(self.connection.request("model", most, "GET", None))
            require_same_shapes(self._plan.shapes, shapes_of(model.tensors))
            self._global = model.count("model", 0, self._plan.rounds.rounds), model.tensors
            if self.val and self._global[0]:
                load_state(self.learner.state, model.tensors)
                scores = self.learner.score(self.val)
                self._figures = {"round": self._global[0]} | scores
                self.session.folder.record(self._figures)
                log.info("The model of round %d, here: %s", self._global[0], in_words(scores))
        return self._global[1]

    def _note_sending(self, round: int, instruction: Payload, answer: Payload, body: bytes) -> None:
        """Before it is sent: if it cannot be logged, it does not leave."""
        line = {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "run": self._plan.run,
            "round": round,
            "phase": instruction.fields.get("phase"),
            "fields": [*answer.fields, *answer.tensors],
            "bytes": len(body),
            "sha256": hashlib.sha256(body).hexdigest(),
        }
        append(self.session.out.path / "sent.jsonl", f"{json.dumps(line)}\n".encode())
