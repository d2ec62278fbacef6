"""A federation's run folder: how it begins, its checkpoints, and its model."""

import logging
import time
import uuid
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from looseknit.errors import LooseknitError, UsageError
from looseknit.federated.layout import State
from looseknit.federated.messages import Payload
from looseknit.job.data.fingerprint import Fingerprint, mismatches
from looseknit.runs.checkpoints import Checkpoints, DamagedError, Name, require_own
from looseknit.runs.folder import RunFolder
from looseknit.runs.session import Session
from looseknit.tasks.task import FullTask

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Journal:
    def __init__(self, session: Session) -> None:
        """Under the session's lock."""
        session.find_run()
        self.session, self.resumes = session, session.resumes
        self.facts: dict[str, Any] = self.folder.read_config()["machine"] if self.resumes else {}
        """What was settled as the run began."""
        self._checkpoints, self._generation = Checkpoints(self.folder.checkpoints), 1
        self._saved_at, self._saving_took = time.monotonic(), 0.1

    @property
    def folder(self) -> RunFolder:
        return self.session.folder

    def begin(
        self,
        task: FullTask,
        options: dict[str, Any],
        population: int,
        checksum: int,
        contents: Fingerprint,
    ) -> None:
        """`options` are those that may change, which `resume` takes from the last start."""
        settled: dict[str, Any] = {
            "run": uuid.uuid4().hex,
            "population": population,
            "checksum": checksum,
        }
        settled["contents"] = contents
        self.facts = settled | self.facts | {"options": options, "directory": str(Path.cwd())}
        same_task = not self.resumes or self.folder.read_config()["task"] == task.describe()
        changed = mismatches(contents, self.facts["contents"])
        if not same_task or self.facts["checksum"] != checksum or changed:
            raise UsageError(
                f"The data or the model has changed since {self.session.out.path} began. "
                "Restore it, or start again with --overwrite."
            )
        self.session.id = self.facts["run"]
        self.session.begin(task.describe(), self.facts, task.files())
        if self.resumes:
            self.folder.write_config(self.session.command, task.describe(), self.facts)

    def restore(self) -> tuple[Payload | None, int]:
        """The last sound checkpoint, and how many rounds there is any trace of."""
        shards = sorted(self._checkpoints.shards(), reverse=True)
        names, metrics = self._checkpoints.folders(), self.folder.metrics
        self._generation = 1 + max((name.generation for name in names), default=0)
        shown = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
        spent = max([shown, *(name.number for name in names)])
        for name, shard in shards:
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
        if shards:
            raise LooseknitError(f"Every checkpoint in {self.folder.checkpoints} is damaged.")
        self.folder.rewind(0)
        return None, spent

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
        except UsageError as error:
            raise LooseknitError(f"{error} {self.session.advice}") from None
        self._checkpoints.prune()
        self._saved_at, self._saving_took = time.monotonic(), time.monotonic() - began


def write_model(session: Session, model: nn.Module, summary: dict[str, Any]) -> None:
    tensors = {  # copied, because safetensors refuses tied ones
        name: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, value in model.state_dict().items()
    }
    session.persistently(lambda: session.finish([safetensors.torch.save(tensors)], summary))
