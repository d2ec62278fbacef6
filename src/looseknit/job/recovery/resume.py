"""Going on from the best checkpoint that any of the founders has on its disk."""

import io
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import IO, Any

from looseknit.cluster.collectives import all_mean
from looseknit.cluster.file_transfer import receive_file, send_file
from looseknit.errors import UsageError, WorkerLostError
from looseknit.files.paths import AccessError
from looseknit.job.agreement import changes
from looseknit.job.data.position import Position
from looseknit.job.data.random_states import fresh_random_states
from looseknit.job.recovery.snapshot import (
    Snapshot,
    has_same_layout,
    load_training_state,
    open_snapshot,
    own_part,
)
from looseknit.job.run import Run
from looseknit.job.setup import Setup
from looseknit.job.worker import Worker
from looseknit.replica.packing import load
from looseknit.runs.checkpoints import KEPT, DamagedError, Name, Shard, require_own

log = logging.getLogger(__name__)

_MUST_MATCH = ("parameter ", "buffer ", "state ", "the order")
# By whether it had finished. If not, another strategy can take it to its end.
_SETTINGS = {False: ("setting ",), True: ("setting ", "the strategy")}
_NEGLIGIBLE = 1e-9
_ATTEMPTS = 1000


class _TryAgainError(Exception):
    """Raised on all workers at once."""


@dataclass
class _Found:
    name: Name
    holders: dict[Shard, list[int]] = field(default_factory=lambda: defaultdict(list))
    damaged: bool = False

    @property
    def shards(self) -> list[Shard]:
        return sorted({shard.rank: shard for shard in self.holders}.values())

    @property
    def whole(self) -> bool:
        return all(shard.workers == len(self.shards) for shard in self.shards)


def _place_of(saved: Mapping[str, Any]) -> list[int]:
    position = Position(**saved)
    return [position.epoch, position.number, position.done, position.steps]


class Resumption:
    def __init__(self, worker: Worker, run: Run, files: ExitStack) -> None:
        """`files` holds open whatever the mixer's state has yet to be loaded from."""
        self._worker, self._group, self._checkpoints = worker, worker.group, run.checkpoints
        self._run, self._files = run, files
        self._damaged: set[tuple[int, Name, Shard]] = set()
        self._siblings, self._failure = worker.group.siblings, ""

    def restore(self) -> Mapping[str, Any] | None:
        """Every founder calls it. Returns the state for the mixer, if there is any."""
        for _ in range(_ATTEMPTS):
            try:
                return self._restore_from(self._choose())
            except _TryAgainError:
                self._files.close()
        raise WorkerLostError("The workers cannot pass the checkpoint to each other.")

    def _choose(self) -> _Found | None:
        found: dict[Name, _Found] = {}
        own: list[tuple[Name, Shard]] = []
        with self._noting_failure():
            if self._run.session.resumes and not self._siblings.index:
                own = self._checkpoints.shards()
        for holder, listed in self._barrier(own).items():
            for name, shard in ((Name(*name), Shard(*shard)) for name, shard in listed):
                checkpoint = found.setdefault(name, _Found(name))
                if (holder, name, shard) in self._damaged:
                    checkpoint.damaged = True
                else:
                    checkpoint.holders[shard].append(holder)
        self._worker.generation = 1 + max((name.generation for name in found), default=0)
        usable = [checkpoint for checkpoint in found.values() if checkpoint.holders]
        if found and not usable:
            raise UsageError(
                f"Every checkpoint in {self._checkpoints.path} is damaged. "
                "Restore one from a backup, or remove that folder to start again."
            )
        recent = sorted(found)[-KEPT:]
        return max(usable, key=lambda each: self._merit(each, each.name in recent), default=None)

    def _merit(self, found: _Found, recent: bool) -> tuple[bool, bool, Name]:
        """A whole one goes before a slightly later one, where that makes the run repeatable."""
        policy, rescued = self._worker.policy, not any(s.workers for s in found.shards)
        good = found.whole or not policy.aligns_checkpoints or (rescued and policy.spares_members)
        return found.whole or not found.damaged, good and recent, found.name

    def _restore_from(self, found: _Found | None) -> Mapping[str, Any] | None:
        if found is None and self._run.was_finished:
            raise UsageError(f"{self._run.folder.path} has finished, and has no checkpoint left.")
        if found is None:
            return None
        worker = self._worker
        own = snapshot = self._own_shard(found)
        exact = snapshot is not None
        if snapshot is None:
            snapshot, own = self._mean_of_shards(found)
        self._adopt_setup(snapshot)
        own = own and own_part(own, worker)
        # In lock-step, optimizers that began apart would never come together.
        load_training_state(
            worker, snapshot, own if exact or worker.policy.spares_members else None
        )
        steps, device = worker.position.steps, worker.replica.weights.device
        worker.random_states = load(own["random"]) if own else fresh_random_states(steps, device)
        worker.draws_apart = bool(own and own.get("draws_apart"))
        self._group.own.saved = list(found.name)
        if self._group.is_leader:
            path, step = self._checkpoints.path / str(found.name), worker.position.number or steps
            log.warning("Resuming from %s, at step %d.", path, step)
        same = snapshot["facts"]["the strategy"] == worker.facts["the strategy"]
        if same and has_same_layout(snapshot, worker) and (exact or worker.policy.spares_members):
            return (own_part(snapshot, worker) or snapshot)["mixer"]
        return None

    def _adopt_setup(self, snapshot: Snapshot) -> None:
        worker, out, finished = self._worker, self._run.session.out.path, self._run.was_finished
        ours = worker.setup
        saved = Setup(**load(snapshot["setup"])) if "setup" in snapshot else ours
        require_own(self._checkpoints.path, saved.run, ours.run)
        then, now = (
            {name: fact for name, fact in facts.items() if name.startswith(_SETTINGS[finished])}
            for facts in (snapshot["facts"], worker.facts)
        )
        # A script may work out its rates from the number of workers, and the run keeps its own.
        if finished or saved.workers == self._group.founders:
            for name in sorted(saved.rates.keys() & ours.rates.keys()):
                then[name], now[name] = saved.rates[name], ours.rates[name]
        if finished:
            then, now = then | saved.code, now | ours.code
        if not self._run.session.command and (listed := changes(then, now, "in the run")):
            raise UsageError(
                f"{out} holds {'a finished' if finished else 'an unfinished'} run with other "
                f"settings:{listed}\nGive it those, or begin a new run in another folder."
            )
        worker.setup = replace(saved, run=saved.run or ours.run, code=ours.code)

    @property
    def _readers(self) -> dict[int, int]:
        """The first worker of each replica, which opens files for the rest, with its number."""
        ranks, size = self._group.agreed.ranks, self._siblings.size
        return {w: ranks[w] // size for w in self._group.members if not ranks[w] % size}

    @property
    def _own_reader(self) -> int:
        return self._group.agreed.replica_of(self._group.id)[0]

    def _own_shard(self, found: _Found) -> Snapshot | None:
        """If each replica can go on exactly as one that saved would have."""
        readers, shards = self._readers, found.shards
        free = not self._worker.policy.aligns_checkpoints and len(readers) > 1
        if free or not found.whole or len(shards) != len(readers):
            return None
        snapshot = self._fetch(found, dict(zip(readers, shards, strict=True)))
        position, strategy = snapshot["position"], snapshot["facts"]["the strategy"]
        point = [*_place_of(position)[:-1], snapshot["mixer"].get("rounds")]
        points = list(self._group.barrier(point).values())
        is_alike = strategy == self._worker.facts["the strategy"] and has_same_layout(
            snapshot, self._worker
        )
        if points != [point] * len(points) or not is_alike:
            return None
        self._worker.replica.load_parameters(snapshot["parameters"])
        return snapshot

    def _mean_of_shards(self, found: _Found) -> tuple[Snapshot, Snapshot | None]:
        """Sets the mean of the saved weights. Returns the shard that had come furthest, and the
        one that this replica saved, if there is one."""
        replica, shards = self._worker.replica, found.shards
        reached: list[list[int]] = []
        damaged: list[Shard] = []
        for index, shard in enumerate(shards):
            holders = found.holders[shard]
            if holders[index % len(holders)] != self._own_reader:
                continue
            with ExitStack() as files:
                file = (
                    None
                    if self._siblings.index
                    else files.enter_context(self._read(found.name, shard, damaged))
                )
                if self._siblings.first("a checkpoint", shard not in damaged and not self._failure):
                    file = files.enter_context(self._siblings.open_firsts(file))
                    snapshot = self._open(file, found.name, shard)
                    reached.append([*_place_of(snapshot["position"]), -index])
                    replica.load_parameters(snapshot["parameters"], share=1 / len(reached))
        said = self._confer(found, damaged, [reached, replica.thawed()])
        places = [place for theirs, _ in said for place in theirs]
        replica.thaw(name for _, names in said for name in names)
        furthest = shards[-max(places)[-1]]
        snapshot = self._fetch(found, dict.fromkeys(self._readers, furthest))
        by_number = {shard.rank: shard for shard in shards}
        owns = {w: by_number.get(number, furthest) for w, number in self._readers.items()}
        own = self._fetch(found, {w: s for w, s in owns.items() if s != furthest}, snapshot)
        if not reached:  # it counts a little, in case all that read a shard are lost
            replica.load_parameters(snapshot["parameters"])
        if len(shards) > 1:
            weights, w = replica.weights, len(reached) or _NEGLIGIBLE
            all_mean(
                self._group,
                weights.fragments,
                lambda span: weights.read(span).mul_(w),
                weights.write,
                w,
            )
            replica.share_weights()
        return snapshot, own if self._readers[self._own_reader] in by_number else None

    def _fetch(
        self, found: _Found, wanted: Mapping[int, Shard], held: Snapshot | None = None
    ) -> Snapshot:
        """This worker's, from its own disk or from one that has it; `held` if it wants none."""
        group, own, link = self._worker.group, self._own_reader, f"shard{self._group.barriers}"
        damaged: list[Shard] = []
        for reader, shard in wanted.items():
            holders = found.holders[shard]
            if reader not in holders and holders[reader % len(holders)] == group.id:
                send_file(group, reader, link, self._read(found.name, shard, damaged))
        if own not in wanted:
            assert held is not None
            self._require_all_fetched(found, damaged, True)
            return held
        if self._siblings.index:
            self._require_all_fetched(found, damaged, True)
            shared = self._files.enter_context(self._siblings.open_firsts(None))
            return self._open(shared, found.name, wanted[own])
        file: IO[bytes] = io.BytesIO()
        if own in (holders := found.holders[wanted[own]]):
            file = self._read(found.name, wanted[own], damaged)
        else:
            try:
                file = receive_file(group, holders[own % len(holders)], link)
            except WorkerLostError:
                self._group.check()
        self._files.enter_context(file)
        self._require_all_fetched(found, damaged, file.seek(0, io.SEEK_END) > 0)
        return self._open(self._siblings.open_firsts(file), found.name, wanted[own])

    def _require_all_fetched(self, found: _Found, damaged: list[Shard], has_own: bool) -> None:
        if not all(self._confer(found, damaged, has_own)):
            raise _TryAgainError

    def _confer(self, found: _Found, damaged: list[Shard], value: Any) -> list[Any]:
        """Every worker's value, unless one has found damage or is lost."""
        members = self._group.members
        reports = self._barrier([damaged, value])
        news = {(w, found.name, Shard(*s)) for w, (shards, _) in reports.items() for s in shards}
        for shard in {shard for *_, shard in news} - {shard for *_, shard in self._damaged}:
            if self._group.is_leader:
                file = self._checkpoints.file(found.name, shard)
                log.warning("%s is damaged, so an earlier checkpoint is tried.", file)
        self._damaged |= news
        if news or members != self._group.members:
            raise _TryAgainError
        return [value for _, value in reports.values()]

    def _read(self, name: Name, shard: Shard, damaged: list[Shard]) -> IO[bytes]:
        """Empty if it is damaged, or out of reach."""
        self._group.own.work += 1
        try:
            with self._noting_failure():
                return self._checkpoints.open(name, shard)
        except DamagedError:
            damaged.append(shard)
        return io.BytesIO()

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """For all to raise: without this worker's disk, the rest might take an older checkpoint."""
        try:
            yield
        except AccessError as error:
            self._failure = str(error)

    def _barrier(self, value: Any) -> dict[int, Any]:
        said = self._group.barrier([self._failure, value])
        for failure in filter(None, (failure for failure, _ in said.values())):
            raise AccessError(failure)
        return {worker: value for worker, (_, value) in said.items()}

    def _open(self, file: IO[bytes], name: Name, shard: Shard) -> Snapshot:
        path, worker = self._checkpoints.file(name, shard), self._worker
        snapshot = open_snapshot(file, str(path))
        theirs, ours = (
            {name: fact for name, fact in facts.items() if name.startswith(_MUST_MATCH)}
            for facts in (snapshot["facts"], worker.facts)
        )
        theirs["the optimizer"] = snapshot["optimizer_class"]
        ours["the optimizer"] = worker.replica.optimizers.kind
        if listed := changes(theirs, ours, "in the checkpoint"):
            raise UsageError(f"{path} is of another model:{listed}\nChoose another run folder.")
        return snapshot
