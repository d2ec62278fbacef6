"""From a command to a federation that is ready for its next round."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from looseknit.cluster.devices import choose_device
from looseknit.errors import UsageError, option, require_extra
from looseknit.federated.embeddings import freeze_embeddings, has_embeddings, require_hidden_words
from looseknit.federated.federation import Federation
from looseknit.federated.journal import Journal
from looseknit.federated.layout import frozen_in, shapes_of, state_of
from looseknit.federated.local import Learner
from looseknit.federated.options import Mode, Options
from looseknit.federated.plan import Plan, Privacy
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
    WaitSettings,
)
from looseknit.federated.task_digest import digest_of
from looseknit.federated.units import has_units
from looseknit.job.data.fingerprint import fingerprint
from looseknit.runs.folder import RunFolder
from looseknit.runs.session import Session
from looseknit.tasks.own import OwnExamples
from looseknit.tasks.registry import create_task
from looseknit.tasks.settings import TaskSettings
from looseknit.tasks.task import Examples, FullTask, Task, in_brief
from looseknit.training.probe import Probe
from looseknit.training.settings import StepSettings

log = logging.getLogger(__name__)

Data = Any
"""A path, several, a dataset of (input, target), or None."""

_IN_A_FEDERATION = {"schedule": "constant", "warmup_share": 0.0}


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
        self, clients: Sequence[str], own: Data, val: Data, overwrite: bool
    ) -> Iterator[FullTask]:
        """Holds the run folder. `clients` are the paths of a simulation's data."""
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
            settings, public = self.options[TaskSettings], paths_in(own)
            if self._named != "lm":  # whose vocabulary would flatter the scores, and reach clients
                public = public or paths_in(val)
            self._require_no_peeking(settings, bool(public))
            begun = session.folder.read_config()["task"] if self._journal.resumes else None
            # lm takes nothing from them, and needs their names to keep them out of its vocabulary.
            private = [] if self.safeguards.blind and self._named != "lm" else clients
            self._task = task = create_task(self._named, settings, public, private, begun)
            self._digest = digest_of(task)  # before reading or training can change its attributes
            self._own = as_examples(own, "Python", lambda p: task.read_training(p, at_server=True))
            self.val = as_examples(val, "Python", lambda paths: task.read(paths, labelled=True))
            seen = [] if self.options[PrivacySettings].is_differential else clients
            self.val = self.val or task.read_held_out(seen) or task.read_held_out(paths_in(own))
            yield task

    @property
    def unit_tolerance(self) -> float:
        if has_units(self._task.describe()):
            return self.safeguards.unit_tolerance
        if self.options[RoundSettings].unit_tolerance:
            raise UsageError("--unit-tolerance has no effect on this task.")
        return 0

    def federation(
        self,
        population: int,
        checksum: int = 0,
        pooled: Examples | None = None,
        probed: Sequence[Examples] = (),
    ) -> Federation:
        """A simulation knows the `checksum` of its clients' sizes, and has their `pooled` data.

        Training has diverged if most of the `probed` data says so.
        """
        journal, task, options = self._journal, self._task, self.options
        step = options[StepSettings].with_defaults(task.defaults() | _IN_A_FEDERATION)
        step.check()
        if step.schedule == "plateau":
            raise UsageError("Clients remember no earlier round. Choose another --schedule.")
        guards, population = self.safeguards, journal.facts.get("population", population)
        privacy = self._privacy(population)
        if not journal.resumes:
            require_workable(guards, options, population)
            if self._mode == "serve":
                require_secure_under_noise(guards, options, population)
        torch.manual_seed(step.seed)
        model = task.first_model().to(self.device)
        self._guard_embeddings(model, has_noise=bool(privacy))
        if privacy or not probed:  # nothing exact may be said of the clients' data
            probed = [public] if (public := self._own or self.val) else []
        probes = [Probe(task, examples, model, step.batch_size) for examples in probed]
        plan = Plan(
            run="",
            task=task.describe(),
            digest=self._digest,
            files=task.files(),
            shapes=shapes_of(state_of(model)),
            frozen=frozen_in(model),
            step=step,
            rounds=options[RoundSettings],
            secure=guards.secure,
            fewest=fewest_in_a_round(guards, options),
            unit_tolerance=self.unit_tolerance,
            privacy=privacy,
        )
        learner = Learner(task, model, plan)
        settled = {
            "population": population,
            "checksum": 0 if guards.blind else checksum,
            "contents": fingerprint(pooled, {}) if pooled and not privacy else {},
            "safeguards": guards._asdict(),
        }
        journal.begin(task, options.given(of_training=False), settled)
        learner.plan = plan = plan.model_copy(update={"run": journal.facts["run"]})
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

    def _privacy(self, population: int) -> Privacy | None:
        settings, rounds = self.options[PrivacySettings], self.options[RoundSettings]
        if not settings.is_differential:
            return None
        require_extra("federated", "Crypto", "opacus")
        if self._journal.added_rounds and not settings.dp_noise:
            raise UsageError(
                "This run's noise was chosen to spend all of --dp-epsilon on its rounds, so it can "
                "have no more. Leave --rounds as it was."
            )
        if not population:
            raise UsageError(
                "Differential privacy needs to know its clients. Make their tokens first."
            )
        from looseknit.federated.privacy.accounting import choose_privacy

        return choose_privacy(settings, rounds, population)

    def _guard_embeddings(self, model: nn.Module, has_noise: bool) -> None:
        if self.options[PrivacySettings].embeddings and not has_embeddings(model):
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
        if privacy := plan.privacy:
            log.info(
                "Differential privacy: noise %.3g, sampling rate %.3g.", privacy.noise, privacy.rate
            )
