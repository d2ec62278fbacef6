"""From a command to a federation that is ready for its next round."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from looseknit.cluster.devices import choose_device
from looseknit.errors import UsageError, option, require_extra
from looseknit.federated.federation import Federation
from looseknit.federated.journal import Journal
from looseknit.federated.layout import shapes_of, state_of
from looseknit.federated.local import Learner
from looseknit.federated.options import Mode, Options
from looseknit.federated.plan import Plan, Privacy
from looseknit.federated.settings import DeviceSettings, PrivacySettings, RoundSettings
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
            self._journal = Journal(session)
            settings, public = self.options[TaskSettings], paths_in(own)
            if self._named != "lm":  # whose vocabulary would flatter the scores, and reach clients
                public = public or paths_in(val)
            self._require_no_peeking(settings, bool(public))
            begun = session.folder.read_config()["task"] if self._journal.resumes else None
            self._task = task = create_task(self._named, settings, public, clients, begun)
            self._own = as_examples(own, "Python", lambda p: task.read_training(p, at_server=True))
            self.val = as_examples(val, "Python", lambda paths: task.read(paths, labelled=True))
            seen = [] if self.options[PrivacySettings].is_differential else clients
            self.val = self.val or task.read_held_out(seen) or task.read_held_out(paths_in(own))
            yield task

    def federation(
        self, population: int, checksum: int = 0, pooled: Examples | None = None
    ) -> Federation:
        """A simulation knows the `checksum` of its clients' sizes, and has their `pooled` data."""
        journal, task, options = self._journal, self._task, self.options
        step = options[StepSettings].with_defaults(task.defaults() | _IN_A_FEDERATION)
        step.check()
        if step.schedule == "plateau":
            raise UsageError("Clients remember no earlier round. Choose another --schedule.")
        privacy = self._privacy(journal.facts.get("population", population))
        torch.manual_seed(step.seed)
        model = task.first_model().to(self.device)
        # Under privacy nothing exact may be kept of the clients' data, and noise may outweigh it.
        contents = fingerprint(pooled, {}) if pooled and not privacy else {}
        probed = None if privacy else pooled or self._own or self.val
        probe = Probe(task, probed, model, step.batch_size) if probed else None
        journal.begin(task, options.given(of_training=False), population, checksum, contents)
        plan = Plan(
            run=journal.facts["run"],
            task=task.describe(),
            files=task.files(),
            shapes=shapes_of(state_of(model)),
            step=step,
            rounds=options[RoundSettings],
            secure=options[PrivacySettings].secure,
            privacy=privacy,
        )
        threshold = options[PrivacySettings].secure_threshold
        federation = Federation(
            Learner(task, model, plan), journal, self._own, self.val, threshold, probe
        )
        saved, federation.spent = journal.restore()
        if saved:
            if shapes_of({n: t for n, t in saved.tensors.items() if n[0] != "("}) != plan.shapes:
                raise UsageError(f"{self.folder.path} is of another model. Choose another --out.")
            federation.restore(saved)
        self._announce(plan, sum(parameter.numel() for parameter in model.parameters()))
        return federation

    def _privacy(self, population: int) -> Privacy | None:
        settings, rounds = self.options[PrivacySettings], self.options[RoundSettings]
        if settings.secure or settings.is_differential:
            require_extra("federated", "Crypto", "opacus")
        if settings.secure:
            from looseknit.federated.privacy.masks import MOST_CLIENTS, MOST_EXPECTED

            count = rounds.clients_per_round or population
            most = (
                MOST_EXPECTED
                if settings.is_differential and population > MOST_CLIENTS
                else MOST_CLIENTS
            )
            if count > most or 1 in (count, population):
                raise UsageError(f"Here --secure takes 2 to {most} --clients-per-round.")
        if not settings.is_differential:
            return None
        if not population:
            raise UsageError(
                "Differential privacy needs to know its clients. Make their tokens first."
            )
        from looseknit.federated.privacy.accounting import choose_privacy

        return choose_privacy(settings, rounds, population)

    def _require_no_peeking(self, settings: TaskSettings, has_public: bool) -> None:
        if has_public or not self.options[PrivacySettings].is_differential:
            return
        if self._named == "tracks" and not (settings.scale or settings.init_from):
            raise UsageError("A scale from the clients' tracks would not be private. Give --scale.")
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
