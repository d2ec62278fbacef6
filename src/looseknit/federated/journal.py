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
from looseknit.federated.messages import Message
from looseknit.runs.checkpoints import Checkpoints, DamagedError, Name
from looseknit.runs.folder import RunFolder
from looseknit.tasks.task import FullTask

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Journal:
    def __init__(self, folder: RunFolder, command: dict[str, Any], overwrite: bool) -> None:
        if not overwrite:
            folder.require_free(command)
        self.folder, self._command = folder, command
        self.resumes = not overwrite and folder.can_continue(command)
        self.facts = folder.read_config()["machine"] if self.resumes else {}
        """What was settled as the run began."""
        self._checkpoints, self._generation = Checkpoints(folder.checkpoints), 1
        self._saved_at, self._saving_took = time.monotonic(), 0.1

    def begin(
        self, task: FullTask, options: dict[str, Any], population: int, checksum: int
    ) -> None:
        """`options` are those that may change, which `resume` takes from the last start."""
        settled = {"run": uuid.uuid4().hex, "population": population, "checksum": checksum}
        self.facts = settled | self.facts | {"options": options, "directory": str(Path.cwd())}
        if not self.resumes:
            self.folder.begin(self._command, task.describe(), self.facts, task.files())
        elif (
            self.folder.read_config()["task"] == task.describe()
            and self.facts["checksum"] == checksum
        ):
            self.folder.write_config(self._command, task.describe(), self.facts)
        else:
            raise UsageError(
                f"The data or the model has changed since {self.folder.path} began. "
                "Restore it, or start again with --overwrite."
            )

    def restore(self) -> tuple[Message | None, int]:
        """The last sound checkpoint, and how many rounds there is any trace of."""
        shards = sorted(self._checkpoints.shards(), reverse=True)
        names, metrics = self._checkpoints.folders(), self.folder.metrics
        self._generation = 1 + max((name.generation for name in names), default=0)
        shown = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
        spent = max([shown, *(name.number for name in names)])
        for name, shard in shards:
            try:
                with self._checkpoints.open(name, shard) as file:
                    saved = Message.decode(file.read())
            except DamagedError as error:
                log.warning("%s Trying an earlier one.", error)
                continue
            if saved.fields["format_version"] > FORMAT_VERSION:
                raise UsageError(
                    f"{self.folder.path} is from a later looseknit. Upgrade to read it."
                )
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
        data = Message({"format_version": FORMAT_VERSION} | fields, tensors).encode()
        try:
            self._checkpoints.draft(name, rank=0, workers=1, blocks=[data]).publish()
        except UsageError as error:
            raise LooseknitError(f"{error} {self.folder.advice}") from None
        self._checkpoints.prune(None)
        self._saved_at, self._saving_took = time.monotonic(), time.monotonic() - began


def write_model(folder: RunFolder, model: nn.Module, summary: dict[str, Any]) -> None:
    tensors = {  # copied, because safetensors refuses tied ones
        name: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, value in model.state_dict().items()
    }
    folder.finish([safetensors.torch.save(tensors)], summary)
