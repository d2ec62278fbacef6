"""`fed join`: a site that trains on its own data whenever the server asks."""

import contextlib
import logging
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from torch import Tensor

from looseknit.cluster.devices import choose_device
from looseknit.errors import LooseknitError, UsageError
from looseknit.federated.founding import Data, as_examples, paths_in
from looseknit.federated.joining.agreeing import agree
from looseknit.federated.joining.connection import Connection
from looseknit.federated.joining.exchange import Exchange
from looseknit.federated.joining.heartbeat import ClientHeartbeat, SupersededError
from looseknit.federated.joining.ledger import Ledger
from looseknit.federated.joining.record import Record, checksums
from looseknit.federated.joining.terms import agreed_plan, require_same_shapes, require_same_task
from looseknit.federated.journal import write_model
from looseknit.federated.layout import State, load_state, shapes_of, state_of
from looseknit.federated.local import Learner
from looseknit.federated.messages import Payload, RefusedError
from looseknit.federated.one_hot import require_no_one_hot
from looseknit.federated.options import Options
from looseknit.federated.plan import Plan
from looseknit.federated.round import REVIEW, UPDATE
from looseknit.federated.serving.tokens import name_in
from looseknit.federated.settings import SiteSettings
from looseknit.federated.site import Respondent, Site
from looseknit.federated.summed_scores import ScoreTally
from looseknit.federated.table_agreement import allow_outvoted_categories
from looseknit.federated.tallies import SCORES, as_update, tally_layout
from looseknit.federated.units import SURVEY, Scales, TableScales, ballot_layout, table_norms
from looseknit.federated.updates import Update
from looseknit.runs.folder import RunFolder
from looseknit.runs.session import Session
from looseknit.tasks.registry import restore_task
from looseknit.tasks.settings import ReadingSettings
from looseknit.tasks.table.creation import summarise_files
from looseknit.tasks.table.settings import TableColumns, TableReading
from looseknit.tasks.table.summary import Summary
from looseknit.tasks.table.task import TableTask
from looseknit.tasks.task import Examples, FullTask, Task, in_brief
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
        url: the server's address, such as https://hub.example.org:8470.
        data: this site's paths or dataset.
        token: what `create_token` gave.
        task: this site's copy of a user's own task, or "file.py:object".
        val: paths or a dataset, to score each global model on. The scores stay here.
        out: the folder for the model, the scores and the record. Default: site-NAME.
        overwrite: replace another run that is in `out`.
        options: those of `looseknit fed join`, such as `ca_file="ca.pem"`.
    """
    chosen = Options(options, [SiteSettings, ReadingSettings])
    if not (name := name_in(token)):
        raise UsageError("That is not a token. Give the whole line that `fed token` printed.")
    terms, folder = chosen[SiteSettings], RunFolder.at(out or f"site-{name}")
    with contextlib.closing(Connection(url, token, terms.ca_file, terms.patience)) as connection:
        exchange = Exchange(connection, ClientHeartbeat(connection))
        joining = _Joining(exchange, chosen, name, data, folder, overwrite)
        try:
            while (plan := joining.plan()).columns:
                joining.agree(plan, plan.columns, task)
            joining.train(plan, task, val)
        finally:
            exchange.heartbeat.stop()
    return str(folder.path)


@dataclass
class _Joining:
    """All that is checked before anything is sent."""

    exchange: Exchange
    options: Options
    name: str
    data: Data
    folder: RunFolder
    overwrite: bool
    _has_joined: bool = False

    def plan(self) -> Plan:
        connection = self.exchange.connection
        told = connection.persistently(lambda: connection.ask("plan"))
        return agreed_plan(told, self.options[SiteSettings])

    def agree(self, plan: Plan, columns: TableColumns, task: str | Task | None) -> None:
        with self.exchange.leaving_on_a_mistake("task"):
            if task not in (None, "table"):
                raise UsageError(
                    "The task is 'table', which comes with looseknit. Leave --task out."
                )
        with self.exchange.leaving_on_a_mistake("data"):
            summary = self._summary(columns)
        with self._folder_for(plan, None) as (_, record, _):
            agree(self.exchange, record, plan, summary, ", ".join(paths_in(self.data)))

    def train(self, plan: Plan, task: str | Task | None, val: Data) -> None:
        exchange = self.exchange
        with exchange.leaving_on_a_mistake("task"):
            full = (learner := self._learner(plan, task)).task
        with exchange.leaving_on_a_mistake("data"):
            full.use_options(self.options[ReadingSettings].model_dump(exclude_none=True))
            if not (examples := as_examples(self.data, "Python", full.read_training)):
                raise UsageError("Give this site's data.")
            probe = _first_probe(learner, examples)
            scored = as_examples(val, "Python", lambda paths: full.read(paths, labelled=True))
            scored = scored or full.read_held_out(paths_in(self.data))
            if plan.sums_scores and not scored:
                raise UsageError("The server adds up the sites' scores. Give this site's --val.")
        with exchange.leaving_on_a_mistake("units"):
            self._require_agreed_units(full, plan, examples.source)
        if plan.refuses_one_hot:
            with exchange.leaving_on_a_mistake("words"):
                require_no_one_hot(learner.model, examples, deployed=True)
        with self._folder_for(plan, examples) as (session, record, ledger):
            if plan.example_privacy:
                with exchange.leaving_on_a_mistake("privacy"):
                    ledger.open(plan, len(examples), self.options[SiteSettings].max_epsilon)
            session.begin(full.describe(), {}, full.files())
            url = exchange.connection.url
            log.info("Joined %s as %s, with %s.", url, self.name, in_brief(examples))
            _Client(exchange, learner, examples, scored, probe, session, record, ledger).run()

    def _learner(self, plan: Plan, task: str | Task | None) -> Learner:
        terms = self.options[SiteSettings]
        try:
            full = restore_task(plan.task, plan.files.__getitem__, task)
        except (ValidationError, KeyError):
            raise UsageError("The server's task is not understood. Install its version.") from None
        if not terms.trust_task:
            require_same_task(full, plan)
        elif not plan.digest:
            raise UsageError("--trust-task has no effect: the task comes with looseknit.")
        allow_outvoted_categories(full, plan.rounds)
        model = full.build_model().to(choose_device(terms.device))
        require_same_shapes(shapes_of(state_of(model)), plan.shapes)
        return Learner(full, model, plan, self.exchange.heartbeat.check)

    def _summary(self, columns: TableColumns) -> Summary:
        if not (paths := paths_in(self.data)):
            raise UsageError("The table task reads files. Give their paths.")
        given = self.options[ReadingSettings].model_dump(include={*TableReading.model_fields})
        return summarise_files(columns, paths, TableReading(**given))

    def _require_agreed_units(self, task: FullTask, plan: Plan, source: str) -> None:
        """For a table that was scaled without this site."""
        if isinstance(task, TableTask) and plan.unit_tolerance:
            columns, scalings = task.spec.columns, task.spec.scalings
            scales = TableScales(self._summary(columns), columns)
            scales.require_like(table_norms(scalings, columns), plan.unit_tolerance, source)

    @contextlib.contextmanager
    def _folder_for(
        self, plan: Plan, examples: Examples | None
    ) -> Iterator[tuple[Session, Record, Ledger]]:
        session = Session(self.folder, {"fed": "join", "run": plan.run})
        with session.locked():
            session.overwrite = self.overwrite and not session.unfinished()
            session.find_run()
            session.id, record = plan.run, Record(self.folder.path, plan)
            with self.exchange.leaving_on_a_mistake("privacy"):
                ledger = Ledger(self.folder.path, record.has_spent)
                ledger.admit(plan, self.overwrite, record.began_without_noise)
            data = checksums(paths_in(self.data), examples)
            record.note_joining(self.exchange.connection.url, self.name, data, self._has_joined)
            self._has_joined = True
            yield session, record, ledger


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
    exchange: Exchange
    learner: Learner
    examples: Examples
    val: Examples | None
    probe: Probe
    session: Session
    record: Record
    ledger: Ledger

    def __post_init__(self) -> None:
        self._plan, self._seen = self.learner.plan, -1
        self._connection, plan = self.exchange.connection, self._plan
        self._account = self.ledger.accounts.get(plan.run)
        told = self._account.examples if self._account else len(self.examples)
        self._site = Site(plan, self.learner.layout, told)
        self._scales = Scales(self.examples) if plan.votes_on_units else None
        self._respondents: dict[str, Respondent] = {}
        if self._scales:
            self._respondents[SURVEY] = Respondent(plan, ballot_layout(), self._scales.votes)
        if plan.sums_scores and isinstance(self.learner.task, TableTask):
            layout = tally_layout(ScoreTally(self.learner).size)
            self._respondents[SCORES] = Respondent(plan, layout, self._score_tally)
        self._frozen: tuple[Any, State] = (None, {})
        """With their checksum."""
        self._global: tuple[int, State] = (-1, {})
        self._figures: dict[str, Any] = {}
        # Kept, so that a restarted round does not mean doing it again.
        self._trained: tuple[int, Update] | None = None

    def run(self) -> None:
        self._note_spending()
        self.exchange.heartbeat.start()
        while not (ending := self._connection.persistently(self._turn)):
            pass
        self.exchange.leave_if_failed(ending, self.record)
        self.exchange.leave("finished")
        log.info("This site's record is in %s", self.session.out.path / "record.txt")
        if self._plan.is_private and self._is_far_worse():  # which the server may not be told
            self.record.note("failed", why="the model is far worse here than an untrained one")
            raise LooseknitError(
                f"On this site's data the model in {self.session.out.path} is far worse than an "
                "untrained one: training diverged, or the noise has drowned it."
            )

    def _turn(self) -> dict[str, Any] | None:
        """Returns the last notice."""
        notice = self._connection.ask("work", seen=self._seen)
        try:
            if notice.get("run") != self._plan.run:
                raise RefusedError("it has begun another run, which must be joined anew")
            if notice.get("rounds") != self._plan.rounds.rounds:
                raise RefusedError("its run has been given more rounds, and must be joined anew")
            if self._scales and notice.get("norms") and not notice.get("ended"):
                with self.exchange.leaving_on_a_mistake("units"):
                    tolerance, source = self._plan.unit_tolerance, self.examples.source
                    self._scales.require_like(notice["norms"], tolerance, source)
            done = (told := Payload(notice)).count("model", 0, self._plan.rounds.rounds)
            if notice.get("counted"):
                self.record.note("counted", round=told.count("counted", 1, notice["rounds"]))
            if self.val:
                self._fetch(done)
            if "step" in notice:
                self.exchange.answer(told, done + 1, lambda: self._reply(told, done), self.record)
            elif notice.get("ended") and not notice.get("failure"):
                self._finish(done)
        except RefusedError as error:
            raise LooseknitError(f"The server cannot be followed: {error}.") from None
        except SupersededError:
            log.warning("Round %d went on without this site.", done + 1)
        self._seen = done
        return notice if notice.get("ended") else None

    def _finish(self, done: int) -> None:
        load_state(self.learner.state, self._fetch(done))
        scores = {name: value for name, value in self._figures.items() if name != "round"}
        if not self.val and isinstance(self.learner.task, TableTask):
            scores = self.learner.score(self.examples)
            log.info("Nothing is held out. On the training data: %s.", in_words(scores))
        summary = {"round": done, "held_out": bool(self.val)}
        write_model(self.session, self.learner.model, summary | scores)
        self.record.note("finished", scores=scores, **summary)

    def _reply(self, instruction: Payload, done: int) -> Payload:
        phase, subject = (
            instruction.fields.get("phase"),
            str(instruction.fields.get("subject") or ""),
        )
        if subject:
            if subject not in self._respondents or (
                subject == SCORES and done < self._plan.rounds.rounds
            ):
                raise RefusedError("it asks for more than its plan said")
            return self._respondents[subject].answer(instruction)
        if phase in (UPDATE, REVIEW):
            self._fetch(done)  # first, for a failure to connect must not cost the round's keys
            if self._global[0] != done:
                raise SupersededError
        if done < self._plan.rounds.rounds:
            return self._site.answer(instruction, lambda: self._train(done + 1))
        if phase != REVIEW or self._plan.is_private:
            raise RefusedError("it asks for more than its plan said")
        return Payload({"far_worse": int(self._is_far_worse())})

    def _is_far_worse(self) -> bool:
        load_state(self.learner.state, self._global[1])
        return self.probe.is_far_worse(self.probe.loss())

    def _score_tally(self) -> Tensor:
        assert self.val
        load_state(self.learner.state, self._global[1])
        return as_update(ScoreTally(self.learner).numbers(self.learner.score_totals(self.val)))

    def _train(self, round: int) -> Update:
        def train() -> Update:
            update = self.learner.update(self._global[1], self.examples, round, self._account)
            log.info("Round %d/%d: loss %.4f", round, self._plan.rounds.rounds, update.loss)
            return update

        if self._account:
            update = self.ledger.paid_for(self._plan.run, round, self._global[1], train)
            self._note_spending()
            return update
        if not self._trained or self._trained[0] != round:
            self._trained = None
            self._trained = round, train()
        return self._trained[1]

    def _note_spending(self) -> None:
        if self._account:
            spent = {
                "epsilon": self.ledger.epsilon(self._plan.run),
                "in_all": self.ledger.epsilon(),
            }
            self.record.note("spent", delta=self._account.terms.delta, **spent)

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
        message = self._connection.request(route, most, "GET", None)
        return Payload.decode(message), zlib.crc32(message) if route == "frozen" else 0
