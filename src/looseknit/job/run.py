"""A job's run folder. Of the workers that share a disk, one keeps the folder on it."""

import itertools
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from looseknit.errors import LooseknitError, UsageError
from looseknit.job.recovery.gathering import Gathering
from looseknit.job.worker import Worker
from looseknit.replica.fragments import dense_parts
from looseknit.replica.replica import plain_name
from looseknit.replica.shards import is_sharded
from looseknit.replica.tensor_file import serialize
from looseknit.runs.checkpoints import Checkpoints
from looseknit.runs.folder import RunFolder
from looseknit.runs.lock import ranks_in
from looseknit.runs.session import Session

Result = TypeVar("Result")


@dataclass
class Run:
    """As it stands, the run of a user's own loop."""

    session: Session
    task: dict[str, Any] = field(default_factory=dict)
    machine: dict[str, Any] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    summary: Callable[[], dict[str, Any]] = dict
    was_finished: bool = False
    """On any worker's disk, as this job began."""
    _worker: Worker = field(init=False)

    @property
    def folder(self) -> RunFolder:
        return self.session.folder

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.folder.checkpoints)

    def attach(self, worker: Worker) -> None:
        self._worker = worker

    def is_users_data(self) -> bool:
        return self.task.get("name") in (None, "own")

    def is_keeper(self) -> bool:
        return not self._worker.apart and self.is_first_here()

    def is_first_here(self) -> bool:
        group = self._worker.group
        ranks, here = group.membership.ranks, ranks_in(self.session.out.path, self._worker.token)
        sharing = (w for w in group.membership.members if w == group.id or ranks[w] in here)
        return next(sharing, None) == group.id

    def find(self) -> None:
        """Every founder calls it, under the lock. Their disks must not hold different runs."""
        disks = {w: disk for w, disk in self._on_all(self._inspect_disk).items() if disk}
        for (first, ours), (second, theirs) in itertools.combinations(disks.items(), 2):
            both_named = ours["id"] and theirs["id"]  # a released folder has no id
            shared = set(ours["saved"]) & set(theirs["saved"])
            if not (ours["id"] == theirs["id"] if both_named else shared):
                raise UsageError(
                    f"The folders of workers {first} and {second} hold different runs: "
                    f"{ours['last']} and {theirs['last']}. Nothing was changed. Move away the "
                    "folder of the run that is not to go on, and start again."
                )
        self._worker.setup.run = max((disk["id"] for disk in disks.values()), default="")
        self.was_finished = any(disk["finished"] for disk in disks.values())

    def begin(self) -> None:
        """Every founder calls it, once the checkpoint has been accepted."""
        setup = self._worker.setup
        ids = self._worker.group.barrier(setup.run or uuid.uuid4().hex)
        self.session.id = setup.run = next(iter(ids.values()))
        self._until_settled(lambda: self._begin_here() if self.is_keeper() else None)

    def join(self) -> None:
        self.session.join_run(self._worker.setup.run)
        if self.is_first_here():
            self.session.begin(self.task, self.machine, self.files)

    def finish(self, trained: bool) -> None:
        """Every member calls it, when all have written their last checkpoint."""
        session, worker = self.session, self._worker

        def write() -> None:
            gathering = Gathering(worker.group.siblings)
            state = gathering.whole(_as_stored(worker.replica.model.state_dict()))
            with gathering.serving() as is_first, worker.group.working():
                is_new = trained or session.folder != session.out
                if is_first and self.is_keeper() and (is_new or not session.out.has_whole_model()):
                    session.persistently(lambda: self._write_model(state))

        self._until_settled(write)
        session.folder = session.out

    def _inspect_disk(self) -> dict[str, Any] | None:
        """None if there is nothing to go on from."""
        session = self.session
        session.find_run()
        if not (session.resumes and self.folder.has_work()):
            session.resumes &= not session.command  # its data may have changed, at no loss
            return None
        before, checksums = self.folder.read_config(), self.machine.get("checksums")
        same_files = before.get("machine", {}).get("checksums", checksums) == checksums
        if before["task"] != self.task or not same_files:
            raise UsageError(
                f"The data has changed since {session.out.path} began: its files, classes or "
                "statistics differ. Restore the data, or train again with --overwrite."
            )
        saved = self.folder.saved()
        found = {"id": session.id, "finished": self.folder.is_finished()}
        return found | {"saved": [path.name for path in saved], "last": str(saved[-1].absolute())}

    def _begin_here(self) -> None:
        self.session.begin(self.task, self.machine, self.files)
        self.folder.rewind(self._worker.position.epoch, self._worker.position.steps)

    def _write_model(self, state: dict[str, Any]) -> None:
        worker = self._worker
        summary = {"workers": len(worker.group.members), "strategy": worker.strategy.name}
        summary = {"step": worker.position.steps} | self.summary() | summary
        data = serialize(state)
        worker.group.check()  # one that was frozen meanwhile must not write
        self.session.finish(data, summary)

    def _until_settled(self, action: Callable[[], None]) -> None:
        """Every member calls it. If one is lost meanwhile, the action is done again."""
        group, members = self._worker.group, None
        while members != group.members:
            members = group.members
            self._on_all(action)

    def _on_all(self, action: Callable[[], Result]) -> dict[int, Result]:
        """Each member's result. One's error is raised on all."""
        group = self._worker.group
        try:
            outcome: list[Any] = [0, action()]
        except LooseknitError as error:
            group.check()
            outcome = [error.exit_code, str(error)]
        outcomes = group.barrier(outcome)
        for code, message in outcomes.values():
            if code:
                raise (UsageError if code == UsageError.exit_code else LooseknitError)(message)
        return {worker: result for worker, (_, result) in outcomes.items()}


def _as_stored(state: dict[str, Any]) -> dict[str, Tensor]:
    stored: dict[str, Tensor] = {}
    for key, tensor in (item for item in state.items() if isinstance(item[1], Tensor)):
        name, parts = plain_name(key), [tensor] if is_sharded(tensor) else dense_parts(tensor)
        names = [name] if len(parts) == 1 else [f"{name}.indices", f"{name}.values"]
        stored |= dict(zip(names, parts, strict=True))
    return stored
