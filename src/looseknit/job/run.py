"""A job's run folder. Of the workers that share a disk, one keeps the folder on it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from looseknit.errors import LooseknitError, UsageError
from looseknit.job.worker import Worker
from looseknit.replica.checks import has_nan
from looseknit.replica.tensor_file import serialize
from looseknit.runs.folder import RunFolder
from looseknit.runs.lock import ranks_in


@dataclass
class Run:
    """As it stands, the run of a user's own loop."""

    folder: RunFolder
    command: dict[str, Any] = field(default_factory=dict)
    task: dict[str, Any] = field(default_factory=dict)
    machine: dict[str, Any] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    overwrite: bool = False
    summary: Callable[[], dict[str, Any]] = dict
    _worker: Worker = field(init=False)

    @property
    def advice(self) -> str:
        if self.command:
            return self.folder.advice
        return f"To resume from {self.folder.path}, run the same command again."

    def attach(self, worker: Worker) -> None:
        self._worker = worker

    def require_ours(self) -> None:
        if self.folder.path.is_file():
            raise UsageError(f"{self.folder.path} is a file. Name a folder.")
        if not self.command and self.folder.is_used() and self.folder.command() != {}:
            raise UsageError(f"{self.folder.path} holds another kind of run. Name a new folder.")

    def is_keeper(self) -> bool:
        return not self._worker.apart and self.is_first_here()

    def is_first_here(self) -> bool:
        roster = self._worker.roster
        ranks, here = roster.membership.ranks, ranks_in(self.folder.path, self._worker.token)
        sharing = (w for w in roster.membership.members if w == roster.id or ranks[w] in here)
        return next(sharing, None) == roster.id

    def begin(self) -> None:
        if self.overwrite or not self.folder.is_of(self.command):
            self.folder.begin(self.command, self.task, self.machine, self.files)
            return
        before, checksums = self.folder.read_config(), self.machine.get("checksums")
        same_files = before.get("machine", {}).get("checksums", checksums) == checksums
        if before["task"] != self.task or not same_files:
            raise UsageError(
                f"The data has changed since {self.folder.path} began: its files, classes or "
                "statistics differ. Restore the data, or train again with --overwrite."
            )

    def write_model(self) -> None:
        worker, replica = self._worker, self._worker.replica
        tensors = {n: t for n, t in replica.model.state_dict().items() if isinstance(t, Tensor)}
        if not replica.weights.are_finite() or has_nan(tensors.values()):
            raise LooseknitError(
                "Training diverged, so no model is written. Lower the learning rate, or clip."
            )
        summary = {"workers": len(worker.roster.members), "strategy": worker.strategy.name}
        summary = {"step": worker.position.steps} | self.summary() | summary
        data = serialize(tensors)
        worker.roster.check()  # the lease: a worker that is cut off must not write
        try:
            self.folder.finish(data, summary)
        except UsageError as error:
            raise LooseknitError(f"{error} {self.advice}") from None

    def on_keepers(self, action: Callable[[], None]) -> None:
        """Every member calls it. If one is lost meanwhile, the action is done again."""
        roster = self._worker.roster
        while True:
            members, failure = roster.members, None
            try:
                if self.is_keeper():
                    action()
            except LooseknitError as error:
                roster.check()
                failure = [error.exit_code, str(error)]
            for code, message in filter(None, roster.meet(failure).values()):
                raise (UsageError if code == UsageError.exit_code else LooseknitError)(message)
            if members == roster.members:
                return
