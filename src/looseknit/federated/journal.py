"""A federation's run folder: how it begins, its checkpoints, and its model."""

import json
import logging
import time
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from looseknit.errors import LooseknitError, UsageError
from looseknit.federated.layout import State
from looseknit.federated.messages import Payload
from looseknit.federated.settings import RoundSettings
from looseknit.files import outbox
from looseknit.files.paths import AccessError, read_whole, replacing
from looseknit.job.data.fingerprint import mismatches
from looseknit.runs.checkpoints import Checkpoints, DamagedError, Name, require_own
from looseknit.runs.folder import Identity, RunFolder
from looseknit.runs.session import Session
from looseknit.tasks.task import FullTask

log = logging.getLogger(__name__)

FORMAT_VERSION = 2


class Journal:
    def __init__(self, session: Session) -> None:
        """Under the session's lock."""
        self.added_rounds = 0
        """How many more the command asks for than the run in the folder had."""
        if not self._find_run_to_reopen(session):
            session.find_run()
        self.session, self.resumes = session, session.resumes
        self.facts: dict[str, Any] = self.folder.read_config()["machine"] if self.resumes else {}
        """What was settled as the run began."""
        self._checkpoints, self._generation = Checkpoints(self.folder.checkpoints), 1
        self._saved_at, self._saving_took = time.monotonic(), 0.1

    @property
    def folder(self) -> RunFolder:
        return self.session.folder

    @property
    def is_finished(self) -> bool:
        return self.resumes and self.folder.has_whole_model()

    def begin(
        self,
        task: FullTask,
        options: dict[str, Any],
        settled: dict[str, Any],
    ) -> None:
        """`options` are those that may change, which `resume` takes from the last start.

        A new run keeps what is `settled`, with the `checksum` and `contents` of its clients' data.
        """
        self.facts = settled | self.facts
        self.facts |= {"options": options, "directory": str(Path.cwd())}
        same_task = not self.resumes or self.folder.read_config()["task"] == task.describe()
        changed = mismatches(settled["contents"], self.facts["contents"])
        if not same_task or self.facts["checksum"] != settled["checksum"] or changed:
            raise UsageError(
                f"The data or the model has changed since {self.session.out.path} began. "
                "Restore it, or start again with --overwrite."
            )
        self.session.id = self.facts["run"]
        self.session.begin(task.describe(), self.facts, task.files())

    def take_up(self) -> None:
        """Once nothing stands in the way. A finished model stays until a later one is whole."""
        if self.added_rounds:
            self.folder.identify(Identity(self.session.id, finished=False))
        if self.resumes:
            task = self.folder.read_config()["task"]
            self.folder.write_config(self.session.command, task, self.facts)

    def restore(self) -> tuple[Payload | None, int]:
        """The last sound checkpoint, and how many rounds there is any trace of."""
        shards = sorted(self._checkpoints.shards(), reverse=True)
        names, metrics = self._checkpoints.folders(), self.folder.metrics
        self._generation = 1 + max((name.generation for name in names), default=0)
        shown = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
        spent = max([shown, *(name.number for name in names)])
        final = self._final_round()
        for name, shard in shards:
            if final and name.epoch < final["round"]:
                break
            try:
                with self._checkpoints.open(name, shard) as file:
                    saved = Payload.decode(file.read())
            except DamagedError as error:
                log.warning("%s Trying an earlier one.", error)
                continue
            if saved.fields["format_version"] > FORMAT_VERSION:
                raise UsageError(
                    f"{self.folder.path} is from a later looseknit. Upgrade to read it."
                )
            require_own(self.folder.checkpoints, saved.fields.get("run", ""), self.facts["run"])
            self.folder.rewind(saved.fields["round"])
            log.info("Resuming after round %d.", saved.fields["round"])
            return saved, spent
        if final:
            fields = {"round": final["round"], "figures": final}
            return Payload(fields, safetensors.torch.load(read_whole(self.folder.model))), spent
        if shards:
            raise LooseknitError(f"Every checkpoint in {self.folder.checkpoints} is damaged.")
        self.folder.rewind(0)
        return None, spent

    def delivered(self) -> set[str]:
        """The clients that have said that they hold the final model."""
        try:
            noted = json.loads(self._deliveries.read_bytes())
            return set(noted["clients"]) if noted["model"] == self._model_name else set()
        except (OSError, ValueError, LookupError, TypeError):
            return set()

    def note_delivered(self, clients: set[str]) -> None:
        noted = {"model": self._model_name, "clients": sorted(clients | self.delivered())}
        with replacing(self._deliveries) as draft:
            draft.write_text(json.dumps(noted) + "\n")

    def is_worth_saving(self) -> bool:
        """Whether a checkpoint now would take a twentieth of the time at most."""
        return time.monotonic() - self._saved_at >= 20 * self._saving_took

    def save(self, fields: dict[str, Any], tensors: State) -> None:
        """`spent` is in the folder's name too, where damage to the file cannot lose it."""
        began, name = time.monotonic(), Name(self._generation, fields["round"], fields["spent"])
        data = Payload(
            {"format_version": FORMAT_VERSION, "run": self.facts["run"]} | fields, tensors
        ).encode()
        try:
            self._checkpoints.draft(name, rank=0, workers=1, blocks=lambda: [data]).publish()
        except AccessError:  # it waits in the outbox for the store to come back
            self.session.persistently(lambda: outbox.drain(self.folder.path))
        except UsageError as error:
            raise LooseknitError(f"{error} {self.session.advice}") from None
        self._checkpoints.prune()
        self._saved_at, self._saving_took = time.monotonic(), time.monotonic() - began

    @property
    def _deliveries(self) -> Path:
        return self.folder.path / "delivered.json"

    @property
    def _model_name(self) -> str:
        return f"{self.facts['run']} {self.folder.read_summary()['round']}"

    def _final_round(self) -> dict[str, Any]:
        """The figures of the model in the folder, which stands in for a checkpoint that is gone."""
        has_model = self.resumes and self.folder.model.exists() and self.folder.summary.exists()
        return self.folder.read_summary() if has_model and self.folder.inspect_model().whole else {}

    def _find_run_to_reopen(self, session: Session) -> bool:
        """A run takes more rounds, and a finished server hands its model out again."""
        folder, command = session.out.latest(), session.command
        if session.overwrite or not (stored := folder.command()) or "options" not in stored:
            return False
        had, asked = (c["options"].get("rounds", RoundSettings().rounds) for c in (stored, command))
        as_it_was = {name: x for name, x in command["options"].items() if name != "rounds"}
        as_it_was |= {name: x for name, x in stored["options"].items() if name == "rounds"}
        hands_out = asked == had and command["fed"] == "serve" and folder.has_whole_model()
        if not folder.is_of(command | {"options": as_it_was}) or not (asked > had or hands_out):
            return False
        session.folder, session.resumes, session.id = folder, True, folder.identity().id
        self.added_rounds = asked - had
        return True


def write_model(session: Session, model: nn.Module, summary: dict[str, Any]) -> None:
    tensors = {  # copied, because safetensors refuses tied ones
        name: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, value in model.state_dict().items()
    }
    session.persistently(lambda: session.finish([safetensors.torch.save(tensors)], summary))
