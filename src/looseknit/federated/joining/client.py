"""`fed join`: a site that trains on its own data whenever the server asks."""

import contextlib
import hashlib
import json
import logging
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from pydantic import ValidationError

from looseknit.cluster.devices import choose_device
from looseknit.errors import LooseknitError, UsageError
from looseknit.federated.founding import Data, as_examples, paths_in
from looseknit.federated.joining.connection import Connection, DeclinedError
from looseknit.federated.joining.heartbeat import ClientHeartbeat, SupersededError
from looseknit.federated.joining.terms import agreed_plan, require_same_shapes, require_same_task
from looseknit.federated.journal import write_model
from looseknit.federated.layout import State, load_state, shapes_of, state_of
from looseknit.federated.local import Learner
from looseknit.federated.messages import Payload, RefusedError
from looseknit.federated.options import Options
from looseknit.federated.round import REVIEW, UPDATE
from looseknit.federated.serving.tokens import name_in
from looseknit.federated.settings import SiteSettings
from looseknit.federated.site import Site
from looseknit.federated.units import SURVEY, Scales, survey_terms
from looseknit.federated.updates import Update
from looseknit.files.paths import append
from looseknit.runs.folder import RunFolder
from looseknit.runs.session import Session
from looseknit.tasks.registry import restore_task
from looseknit.tasks.settings import ReadingSettings
from looseknit.tasks.task import Examples, Task, in_brief
from looseknit.training.evaluation import in_words
from looseknit.training.probe import Probe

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
        with _leaving_on_a_mistake(connection, "task"):
            try:
                full = restore_task(plan.task, plan.files.__getitem__, task)
            except (ValidationError, KeyError):
                raise UsageError(
                    "The server's task is not understood. Install its version."
                ) from None
            if not terms.trust_task:
                require_same_task(full, plan)
            elif not plan.digest:
                raise UsageError("--trust-task has no effect: the task comes with looseknit.")
            model = full.build_model().to(choose_device(terms.device))
            require_same_shapes(shapes_of(state_of(model)), plan.shapes)
        heartbeat = ClientHeartbeat(connection)
        learner = Learner(full, model, plan, heartbeat.check)
        with _leaving_on_a_mistake(connection, "data"):
            full.use_options(chosen[ReadingSettings].model_dump(exclude_none=True))
            if not (examples := as_examples(data, "Python", full.read_training)):
                raise UsageError("Give this site's data.")
            probe = _first_probe(learner, examples)
        scored = as_examples(val, "Python", lambda paths: full.read(paths, labelled=True))
        scored = scored or full.read_held_out(paths_in(data))
        session = Session(folder, {"fed": "join", "run": plan.run})
        with session.locked():
            session.overwrite = overwrite and not session.unfinished()
            session.find_run()
            session.id = plan.run
            session.begin(full.describe(), {}, full.files())
            log.info("Joined %s as %s, with %s.", url, name, in_brief(examples))
            _Client(connection, heartbeat, learner, examples, scored, probe, session).run()
    return str(folder.path)


class _OtherUnitsError(UsageError):
    pass


@contextlib.contextmanager
def _leaving_on_a_mistake(
    connection: Connection, why: str, kind: type[UsageError] = UsageError
) -> Iterator[None]:
    """The server is told only that word, for the message may quote the site's data."""
    try:
        yield
    except kind:
        _say_goodbye(connection, why)
        raise


def _say_goodbye(connection: Connection, why: str) -> None:
    with contextlib.suppress(LooseknitError):
        connection.ask("goodbye", "POST", why=why)


def _first_probe(learner: Learner, examples: Examples) -> Probe:
    """Of the untrained model. It also finds other columns or classes, before any round."""
    try:
        return Probe(learner.task, examples, learner.model, learner.plan.step.batch_size)
    except (RuntimeError, IndexError) as error:
        raise UsageError(
            f"{examples.source} does not fit the task's model: {str(error).splitlines()[0]}. "
            "Check its columns and classes."
        ) from None


@dataclass
class _Client:
    connection: Connection
    heartbeat: ClientHeartbeat
    learner: Learner
    examples: Examples
    val: Examples | None
    probe: Probe
    session: Session

    def __post_init__(self) -> None:
        self._plan, self._seen = self.learner.plan, -1
        self._site = Site(self._plan, self.learner.layout, len(self.examples))
        self._voter = Site(*survey_terms(self._plan), examples=1)
        self._scales = Scales(self.examples) if self._plan.unit_tolerance else None
        self._frozen: tuple[Any, State] = (None, {})
        """With their checksum."""
        self._global: tuple[int, State] = (-1, {})
        self._figures: dict[str, Any] = {}
        # Kept, so that neither a failed upload nor a restarted round means doing it again.
        self._trained: tuple[int, Update] | None = None
        self._answer: tuple[str, Payload] | None = None

    def run(self) -> None:
        with (
            _leaving_on_a_mistake(self.connection, "units", _OtherUnitsError),
            self.heartbeat.beating(),
        ):
            while not (ending := self.connection.persistently(self._turn)):
                pass
        _say_goodbye(self.connection, "" if ending.get("failure") else "finished")
        if failure := ending.get("failure"):
            raise LooseknitError(f"The server has given up: {str(failure)[:300]!r}")
        if self._plan.privacy and self._is_far_worse():  # which the server may not be told
            raise LooseknitError(
                f"On this site's data the model in {self.session.out.path} is far worse than an "
                "untrained one: training diverged, or the noise has drowned it."
            )

    def _turn(self) -> dict[str, Any] | None:
        """Returns the last notice."""
        notice = self.connection.ask("work", seen=self._seen)
        try:
            if notice.get("run") != self._plan.run:
                raise RefusedError("it has begun another run, which must be joined anew")
            if notice.get("rounds") != self._plan.rounds.rounds:
                raise RefusedError("its run has been given more rounds, and must be joined anew")
            if notice.get("norms") and not notice.get("ended"):
                self._require_same_units(notice["norms"])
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
            self._answer = step, self._reply(instruction, done)
        answer = self._answer[1]
        self._note_sending(round, instruction, answer, body := answer.encode())
        try:
            self.connection.request("answer", 1 << 16, "POST", body, round=round, step=step)
        except DeclinedError as error:
            log.warning("Round %d: this site is refused: %s.", round, error)

    def _reply(self, instruction: Payload, done: int) -> Payload:
        phase = instruction.fields.get("phase")
        if instruction.fields.get("subject") == SURVEY and (scales := self._scales):
            return self._voter.answer(instruction, lambda: Update(scales.votes(), 1, 0.0))
        if phase in (UPDATE, REVIEW):
            self._fetch(done)  # first, for a failure to connect must not cost the round's keys
            if self._global[0] != done:
                raise SupersededError
        if done < self._plan.rounds.rounds:
            return self._site.answer(instruction, lambda: self._train(done + 1))
        if phase != REVIEW or self._plan.privacy:
            raise RefusedError("it asks for more than its plan said")
        return Payload({"far_worse": int(self._is_far_worse())})

    def _is_far_worse(self) -> bool:
        load_state(self.learner.state, self._global[1])
        return self.probe.is_far_worse(self.probe.loss())

    def _require_same_units(self, norms: Any) -> None:
        try:
            why = self._scales and self._scales.complaint(norms, self._plan.unit_tolerance)
        except (ValueError, TypeError):
            raise RefusedError("its scales are malformed") from None
        if why:
            raise _OtherUnitsError(
                f"{self.examples.source} seems to be in other units: {why}. Convert it and join "
                "again. If it is right, the server needs a higher --unit-tolerance."
            )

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
            model = self._download("model")[0]
            if self._frozen[0] != model.fields.get("frozen"):
                frozen, checksum = self._download("frozen")
                self._frozen = checksum, frozen.tensors
            require_same_shapes(
                self._plan.shapes, shapes_of(state := self._frozen[1] | model.tensors)
            )
            self._global = model.count("model", 0, self._plan.rounds.rounds), state
            if self.val and self._global[0]:
                load_state(self.learner.state, state)
                scores = self.learner.score(self.val)
                self._figures = {"round": self._global[0]} | scores
                self.session.folder.record(self._figures)
                log.info("The model of round %d, here: %s", self._global[0], in_words(scores))
        return self._global[1]

    def _download(self, route: str) -> tuple[Payload, int]:
        """With a checksum, if it is the frozen parameters."""
        most = sum(tensor.nbytes + 1024 for tensor in self.learner.state.values()) + (1 << 16)
        message = self.connection.request(route, most, "GET", None)
        return Payload.decode(message), zlib.crc32(message) if route == "frozen" else 0

    def _note_sending(self, round: int, instruction: Payload, answer: Payload, body: bytes) -> None:
        """Before it is sent: if it cannot be logged, it does not leave."""
        line = {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "run": self._plan.run,
            "round": round,
            "subject": instruction.fields.get("subject") or "model",
            "phase": instruction.fields.get("phase"),
            "fields": [*answer.fields, *answer.tensors],
            "bytes": len(body),
            "sha256": hashlib.sha256(body).hexdigest(),
        }
        append(self.session.out.path / "sent.jsonl", f"{json.dumps(line)}\n".encode())
