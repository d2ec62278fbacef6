"""From a command to a federation that is ready for its next round."""

import logging
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from looseknit.cluster.devices import choose_device
from looseknit.errors import UsageError, option, require_extra
from looseknit.federated.buffers import constant_buffers
from looseknit.federated.embeddings import freeze_embeddings, has_embeddings, require_hidden_words
from looseknit.federated.federation import Federation
from looseknit.federated.journal import Journal
from looseknit.federated.layout import frozen_in, shapes_of, state_of
from looseknit.federated.local import Learner
from looseknit.federated.one_hot import require_no_one_hot
from looseknit.federated.options import Mode, Options, values_of
from looseknit.federated.plan import Account, ExamplePrivacy, Plan, Privacy
from looseknit.federated.safeguards import (
    choose_safeguards,
    fewest_in_a_round,
    require_secure_under_noise,
    require_workable,
    stored_safeguards,
)
from looseknit.federated.settings import (
    DeviceSettings,
    PrivacySettings,
    RoundSettings,
    SampleSettings,
    ScoreSettings,
    WaitSettings,
)
from looseknit.federated.table_agreement import TableAgreement, allow_outvoted_categories
from looseknit.federated.task_digest import digest_of
from looseknit.federated.units import has_units
from looseknit.files.splits import find_parts
from looseknit.job.data.fingerprint import fingerprint
from looseknit.runs.folder import RunFolder
from looseknit.runs.session import Session
from looseknit.tasks.defaults import IN_A_FEDERATION
from looseknit.tasks.own import OwnExamples, OwnTask
from looseknit.tasks.registry import create_task
from looseknit.tasks.settings import TaskSettings
from looseknit.tasks.table.summary import Summary
from looseknit.tasks.task import Examples, FullTask, Task, in_brief
from looseknit.training.probe import Probe
from looseknit.training.settings import StepSettings

log = logging.getLogger(__name__)

Data = Any
"""A path, several, a dataset of (input, target), or None."""

# A table's own defaults go by its number of rows, which under differential privacy is a secret.
_FOR_A_PRIVATE_TABLE = {"batch_size": 64, "for_adamw": {"weight_decay": 0.0}}


def paths_in(data: Data) -> list[str]:
    """None of them, if it is a dataset."""
    names = data if isinstance(data, list | tuple) else [data]
    return [os.fspath(n) for n in names] if all(isinstance(n, str | Path) for n in names) else []


def as_examples(data: Data, source: str, read: Any) -> Examples | None:
    """`read` takes paths."""
    if data is None or (isinstance(data, list | tuple) and not data):
        return None
    return read(paths) if (paths := paths_in(data)) else OwnExamples(data, source)


class Founding:
    def __init__(
        self, mode: Mode, task: str | Task, options: Options, out: str | os.PathLike[str]
    ) -> None:
        self.options, self.folder, self._mode, self._named = options, RunFolder.at(out), mode, task
        self.device = choose_device(options[DeviceSettings].device)

    @contextmanager
    def begun(
        self, parts: Sequence[Sequence[str]], own: Data, val: Data, overwrite: bool
    ) -> Iterator[None]:
        """Holds the run folder. `parts` are a simulation's paths, as they were grouped."""
        self._clients = clients = [path for part in parts for path in part]
        self._given = own, val
        named = self._named if isinstance(self._named, str) else "(from Python)"
        command: dict[str, Any] = {"fed": self._mode, "task": named}
        command |= {"data": list(clients), "val": paths_in(val)}
        command |= {"server_data": paths_in(own), "options": self.options.given(of_training=True)}
        session = Session(self.folder, command, overwrite)
        with session.locked():
            self._journal = journal = Journal(session)
            self.safeguards = (
                stored_safeguards(journal.facts, self.options)
                if journal.resumes
                else choose_safeguards(self._mode, self.options)
            )
            self._run = journal.facts.get("run") or uuid.uuid4().hex
            self._public = paths_in(own)
            if self._named != "lm":  # whose vocabulary would flatter the scores, and reach clients
                self._public = self._public or paths_in(val)
            self._require_no_peeking(self.options[TaskSettings], bool(self._public))
            self._table = self._table_agreement(parts)
            yield

    def preliminary_plan(self, population: int) -> Plan | None:
        """For a server whose sites must summarise their tables before there is a task."""
        if not self._table or not self._table.asks_sites:
            return None
        self._require_workable(population)
        step = self._step({"optimizer": "adamw"})
        return self._plan({"name": "table"}, step, columns=self._table.columns, files={}, shapes={})

    def create_task(self, summaries: Sequence[Summary] = ()) -> FullTask:
        """`summaries` are what a `preliminary_plan` led to."""
        (own, val), clients, settings = self._given, self._clients, self.options[TaskSettings]
        begun = self._journal.folder.read_config()["task"] if self._journal.resumes else None
        # lm takes nothing from them, and needs their names to keep them out of its vocabulary.
        private = [] if self.safeguards.blind and self._named != "lm" else clients
        self._task = task = (
            self._table.task(summaries, self.safeguards.unit_tolerance)
            if self._table
            else create_task(self._named, settings, self._public, private, begun)
        )
        self._digest = digest_of(task)  # before reading or training can change its attributes
        allow_outvoted_categories(task, self.options[RoundSettings])
        self._own = as_examples(own, "Python", lambda p: task.read_training(p, at_server=True))
        self.val = as_examples(val, "Python", lambda paths: task.read(paths, labelled=True))
        seen = [] if self.options[PrivacySettings].is_differential else clients
        self.val = self.val or task.read_held_out(seen) or task.read_held_out(paths_in(own))
        return task

    @property
    def unit_tolerance(self) -> float:
        """Under privacy only a table is compared, with its public sample. The clip bounds all."""
        is_private = self.options[PrivacySettings].is_differential
        if self._named == "table" or (has_units(self._task.describe()) and not is_private):
            return self.safeguards.unit_tolerance
        if self.options[RoundSettings].unit_tolerance:
            where = "under differential privacy" if is_private else "on this task"
            raise UsageError(f"--unit-tolerance has no effect {where}.")
        return 0

    def federation(
        self,
        population: int,
        checksum: int = 0,
        pooled: Examples | None = None,
        probed: Sequence[Examples] = (),
        sizes: Sequence[int] = (),
    ) -> Federation:
        """A simulation has its clients' `sizes`, a `checksum` of those, and their `pooled` data.

        Training has diverged if most of the `probed` data says so.
        """
        journal, task, options = self._journal, self._task, self.options
        guards, population = self.safeguards, journal.facts.get("population", population)
        is_private = options[PrivacySettings].is_differential
        is_private_table = is_private and self._named == "table"
        step = self._step(task.defaults() | (_FOR_A_PRIVATE_TABLE if is_private_table else {}))
        privacy = self._privacy(population)
        if not journal.resumes:
            self._require_workable(population)
        torch.manual_seed(step.seed)
        model = task.first_model().to(self.device)
        self._guard_embeddings(model, has_noise=is_private)
        public = self._own or self.val
        if is_private or not probed:  # nothing exact may be said of the clients' data
            probed = [public] if public else []
        probes = [Probe(task, examples, model, step.batch_size) for examples in probed]
        refuses_one_hot = self._is_own_task and guards.embeddings != "learned" and not is_private
        if refuses_one_hot and probed:
            require_no_one_hot(model, probed[0], deployed=self._mode == "serve")
        constant = journal.facts.get("constant", [])
        if is_private and not journal.resumes:
            constant = constant_buffers(model, public)
        plan = self._plan(
            task.describe(),
            step,
            digest=self._digest,
            files=task.files(),
            shapes=shapes_of(state_of(model)),
            frozen=frozen_in(model) + constant,
            refuses_one_hot=refuses_one_hot,
            **{"example_privacy" if isinstance(privacy, ExamplePrivacy) else "privacy": privacy},
        )
        learner = Learner(task, model, plan)
        self.accounts = self._accounts(plan, sizes)
        settled = {
            "run": self._run,
            "constant": constant,
            "accounts": [account.model_dump() for account in self.accounts],
            "population": population,
            "checksum": 0 if guards.blind else checksum,
            "contents": fingerprint(pooled, {}) if pooled and not is_private else {},
            "safeguards": guards._asdict(),
        }
        journal.begin(task, options.given(of_training=False), settled)
        threshold, waits = options[PrivacySettings].secure_threshold, options[WaitSettings]
        federation = Federation(learner, journal, self._own, self.val, threshold, waits, probes)
        saved, federation.spent = journal.restore()
        if saved:
            tied = model.state_dict().keys() - plan.shapes.keys()  # a finished model has those too
            if (
                shapes_of({n: t for n, t in saved.tensors.items() if n[0] != "(" and n not in tied})
                != plan.shapes
            ):
                raise UsageError(f"{self.folder.path} is of another model. Choose another --out.")
            federation.restore(saved)
        journal.take_up()
        self._announce(plan, sum(parameter.numel() for parameter in model.parameters()))
        return federation

    @property
    def _is_own_task(self) -> bool:
        return isinstance(self._task, OwnTask)

    def _table_agreement(self, parts: Sequence[Sequence[str]]) -> TableAgreement | None:
        if self._named != "table":
            for name in values_of(self.options[SampleSettings], self.options[ScoreSettings]):
                raise UsageError(f"{option(name)} has no effect on this task.")
        if self._named != "table" or self._journal.resumes:
            return None
        if not all(parts):
            raise UsageError("The table task reads files. Give their paths.")
        sites = (
            [[str(f)] for f in find_parts(parts[0]).require_train()] if len(parts) == 1 else parts
        )
        return TableAgreement(self.options, self._public, sites, self.safeguards.blind)

    def _step(self, defaults: dict[str, Any]) -> StepSettings:
        step = self.options[StepSettings].with_defaults(defaults | IN_A_FEDERATION)
        step.check()
        if step.schedule == "plateau":
            raise UsageError("Clients remember no earlier round. Choose another --schedule.")
        return step

    def _require_workable(self, population: int) -> None:
        require_workable(self.safeguards, self.options, population)
        if self._mode == "serve":
            require_secure_under_noise(self.safeguards, self.options, population)

    def _plan(self, task: dict[str, Any], step: StepSettings, **more: Any) -> Plan:
        return Plan(
            run=self._run,
            task=task,
            step=step,
            rounds=self.options[RoundSettings],
            secure=self.safeguards.secure,
            fewest=fewest_in_a_round(self.safeguards, self.options),
            unit_tolerance=self.unit_tolerance,
            sums_scores=self.options[ScoreSettings].sum_scores,
            **{"privacy": None} | more,
        )

    def _accounts(self, plan: Plan, sizes: Sequence[int]) -> list[Account]:
        """Of simulated clients. A run that resumes must not count their examples anew."""
        if self._journal.resumes or not plan.example_privacy:
            return [Account(**one) for one in self._journal.facts.get("accounts", [])]
        from looseknit.federated.privacy.accounting import open_account

        return [open_account(plan, size) for size in sizes]

    def _privacy(self, population: int) -> Privacy | ExamplePrivacy | None:
        settings, rounds = self.options[PrivacySettings], self.options[RoundSettings]
        if not settings.is_differential:
            return None
        require_extra("federated", "Crypto", "opacus")
        if self._journal.added_rounds and not settings.dp_noise:
            raise UsageError(
                "This run's noise was chosen to spend all of --dp-epsilon on its rounds, so it can "
                "have no more. Leave --rounds as it was."
            )
        from looseknit.federated.privacy.accounting import DEFAULT_DELTA, choose_privacy

        if settings.dp_unit == "example" and settings.dp_epsilon:
            clip, delta = settings.dp_clip or 1.0, settings.dp_delta or DEFAULT_DELTA
            return ExamplePrivacy(clip=clip, budget=settings.dp_epsilon, delta=delta)
        if not population:
            raise UsageError(
                "Differential privacy needs to know its clients. Make their tokens first."
            )
        return choose_privacy(settings, rounds, population)

    def _guard_embeddings(self, model: nn.Module, has_noise: bool) -> None:
        choice = self.options[PrivacySettings].embeddings
        accepts_one_hot = choice == "learned" and self._is_own_task and not has_noise
        if choice and not accepts_one_hot and not has_embeddings(model):
            raise UsageError("--embeddings has no effect: the model has none.")
        learned = freeze_embeddings(model, self.safeguards.embeddings)
        if not self.safeguards.embeddings and not has_noise:
            require_hidden_words(self._task, learned, deployed=self._mode == "serve")

    def _require_no_peeking(self, settings: TaskSettings, has_public: bool) -> None:
        if has_public or not self.options[PrivacySettings].is_differential:
            return
        if self._named == "tracks" and not (settings.scale or settings.init_from):
            raise UsageError("A scale from the clients' tracks would not be private. Give --scale.")
        needs_labels = self._named in ("text", "image") and self.safeguards.blind
        if needs_labels and not settings.labels:
            raise UsageError(
                "Classes from the clients' data would not be private. Give --labels FILE, or --val."
            )
        if settings.model == "albert" and not settings.vocab:
            raise UsageError(
                "A vocabulary from the clients' text would not be private. "
                "Give --vocab, or the server text of its own."
            )

    def _announce(self, plan: Plan, parameters: int) -> None:
        given = self.options.given(of_training=True)
        idle = ", ".join(option(name) for name in given if name[:7] == "server_" and given[name])
        log.info("The model has %s parameters.", f"{parameters:,}")
        if self._own and plan.rounds.server_epochs != 0:
            log.info("After each round the server trains on %s.", in_brief(self._own))
        elif idle:
            log.warning("The server trains on no data, so these have no effect: %s.", idle)
        if self.val:
            log.info("Scoring on %s.", in_brief(self.val))
        if terms := plan.example_privacy:
            log.info(
                "Differential privacy for each example: ε %g, δ %g.", terms.budget, terms.delta
            )
        if privacy := plan.privacy:
            log.info(
                "Differential privacy: noise %.3g, sampling rate %.3g.", privacy.noise, privacy.rate
            )
