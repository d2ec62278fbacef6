"""A job's worker whose loop another library runs.

The library's counters, callbacks and schedules travel as part of the job's `state`. Between two
steps the loop calls `gap`, where the job saves, admits and rejoins. If it has thereby taken other
state, the loop is unwound, and begun again at the place that this state gives.
"""

import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from looseknit.cluster.limits import Limits
from looseknit.cluster.placement import find_placement
from looseknit.cluster.reports import briefing, own_replica_size
from looseknit.errors import UsageError
from looseknit.files.paths import locate
from looseknit.integrations.default_run import choose_run
from looseknit.integrations.setup_exchange import SetupExchange
from looseknit.job import Job, distribute
from looseknit.job.lone_calls import BY_ALL
from looseknit.strategies.base import Strategy
from looseknit.strategies.registry import create_strategy

log = logging.getLogger(__name__)

RunOption = str | os.PathLike[str] | bool | None
_ENDLESS = 10**12  # the library says when the loop ends


class LoopMovedError(Exception):
    """Unwinds the library's loop, which is no longer where the job is."""


class LoopState:
    """State that the job may hand over at any gap, and that the loop takes up when it can."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read
        self._arrived: Any = None

    def state_dict(self) -> Any:
        return self._arrived or self._read()

    def load_state_dict(self, state: Any) -> None:
        self._arrived = state

    @property
    def has_arrived(self) -> bool:
        return self._arrived is not None

    def take(self) -> Any:
        arrived, self._arrived = self._arrived, None
        return arrived


class SharedLoopState(LoopState, LRScheduler):
    """A scheduler to the job, so that all resume with that of the worker that came furthest."""


@dataclass(frozen=True)
class TrainerSetup:
    """What a library has set up."""

    model: nn.Module
    optimizers: Sequence[Optimizer]
    schedulers: Sequence[Any]
    step: int
    """Of the library's own checkpoint, if it has loaded one."""
    place: SharedLoopState
    own: LoopState
    root: str
    """The folder that the library writes in."""
    settings: Mapping[str, Any]
    """What must be the same on all workers, and at a resume."""
    recipe: Any
    """What else tells it from another training by the same command."""


@dataclass
class Member:
    strategy: str | Strategy
    run: RunOption
    min_workers: int | None
    timeout: float
    patience: float

    job: Job | None = field(default=None, init=False)
    folder: Path | None = field(default=None, init=False)
    validating: ExitStack = field(default_factory=ExitStack, init=False)
    """For an `averaged` that one hook begins and another ends. An error ends it before the job."""
    _last_job: Job | None = field(default=None, init=False)
    _setup_exchange: SetupExchange | None = field(default=None, init=False)
    _found_at_setup: tuple[int, int] | None = field(default=None, init=False)
    _place: LoopState = field(init=False)
    _gaps: Iterator[int] = field(init=False)
    _is_alone: bool = field(default=False, init=False)
    _loss: Tensor | float = field(default=0.0, init=False)
    _losses: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        named = self.strategy
        if (create_strategy(named) if isinstance(named, str) else named).name == "allreduce":
            raise UsageError("allreduce is DDP, which this library runs by itself. Choose another.")
        if own_replica_size() > 1:
            raise UsageError(
                "Lightning and Transformers train with one worker to a replica. Leave "
                "--replica-size out, or write the loop with looseknit.distribute."
            )

    # Shares of the data

    @property
    def rank(self) -> int:
        return self._rank_and_shares()[0]

    @property
    def shares(self) -> int:
        """One for each founder, whoever comes and goes, so that an epoch keeps its length."""
        return self._rank_and_shares()[1]

    @property
    def share(self) -> int:
        """Newcomers count down from the last: scripts give number 0 more to do."""
        rank, shares = self._rank_and_shares()
        return rank if rank < shares else shares - 1 - rank % shares

    @property
    def order(self) -> int:
        """0 for founders. A newcomer shuffles otherwise than the founder whose share it has."""
        return self.rank // self.shares

    @property
    def is_founder(self) -> bool:
        """Whether it began or resumed the job with the others, and did not come later."""
        return bool(self.job and self.job._worker.is_founder)

    @property
    def leads(self) -> bool:
        """Before the first job, worker 0 does. After one, whoever led at its end."""
        return self._last_job.is_leader if self._last_job else not self.rank

    def _rank_and_shares(self) -> tuple[int, int]:
        if self._found_at_setup:
            return self._found_at_setup
        if not (placement := find_placement()):
            return 0, 1
        return placement.rank, found.founders if (found := briefing()) else placement.size

    # The way through a job

    def begin_setup(self) -> None:
        if not self._setup_exchange:
            self._setup_exchange = SetupExchange(Limits(self.timeout, self.patience))
            self._found_at_setup = self._setup_exchange.rank, self._setup_exchange.founders

    def end_setup(self) -> None:
        """From here on exchanges go through the job, which outlives any worker."""
        if exchange := self._setup_exchange:
            self._setup_exchange = None
            exchange.close()

    @contextmanager
    def training(self, setup: TrainerSetup) -> Iterator[None]:
        """Enter it after `begin_setup`. After the block, the model is the workers' mean."""
        self.folder, self._place = self._choose_folder(setup), setup.place
        state = {f"scheduler {n}": scheduler for n, scheduler in enumerate(setup.schedulers)}
        with distribute(
            setup.model,
            setup.optimizers,
            self.strategy,
            run=self.folder,
            state=state | {"trainer": setup.place, "worker": setup.own},
            settings=setup.settings,
            min_workers=self.min_workers,
            timeout=self.timeout,
            patience=self.patience,
            _step=setup.step,
        ) as job:
            gaps: Any = job.steps(_ENDLESS, every=1, reseed=False)
            with closing(gaps), self.validating:
                try:
                    self.job, self._last_job, self._gaps = job, job, gaps
                    if next(gaps, None) is None and job.is_leader:
                        log.warning("%s has finished, and nothing is left to train.", self.folder)
                    yield
                    self.record({})
                finally:
                    self.job = None
                    self.end_setup()

    def gap(self) -> None:
        """Call it where nothing is half done: after each step, and when the loop has ended."""
        next(self._gaps, None)
        if self._place.has_arrived:
            raise LoopMovedError

    def _choose_folder(self, setup: TrainerSetup) -> Path | None:
        if self.run is True:
            shapes = [(name, list(p.shape)) for name, p in setup.model.named_parameters()]
            rates = [
                (name, value)
                for optimizer in setup.optimizers
                for name, value in optimizer.defaults.items()
                if isinstance(value, float)
            ]
            recipe = str([setup.recipe, shapes, rates])
            return choose_run(setup.root, recipe, self.gather, warns=not self.rank)
        if not self.run:
            return None
        if (folder := locate(self.run)).resolve() == locate(setup.root).resolve():
            raise UsageError(
                f"run is {folder}, where the trainer writes files of the same names as a run's. "
                "Name another folder, such as one inside it."
            )
        return folder

    # Exchanges. All make the same calls, but at different steps if their streams differ in length.

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For what this worker does while the others do not: its exchanges are with itself."""
        before, self._is_alone = self._is_alone, True
        try:
            yield
        finally:
            self._is_alone = before

    def gather(self, value: Any) -> list[Any]:
        """The workers' values, by way of JSON. The leader's is the first."""
        if self._is_alone or not (self._setup_exchange or self.job):
            return [value]
        text = json.dumps(value, default=_as_path)
        if self._setup_exchange:
            return list(map(json.loads, self._setup_exchange.gather(text)))
        assert self.job
        return list(map(json.loads, self.job._barriers.gather(text, BY_ALL)))

    @property
    def has_own_weights(self) -> bool:
        """Whether the model is not the workers' mean, but could be made so."""
        if not self.job or self._setup_exchange or self._is_alone:
            return False
        return not self.job._barriers.holding_mean

    def averaged(self) -> AbstractContextManager[None]:
        if self.job and self.has_own_weights:
            return self.job._barriers.averaged(BY_ALL)
        return nullcontext()

    # Figures

    def show_loss(self, loss: Tensor) -> None:
        if self.job and loss.numel() == 1:
            self.job.show_loss(loss)
            self._loss, self._losses = self._loss + loss.detach().float(), self._losses + 1

    def record(self, figures: Mapping[str, Any]) -> None:
        """Those that are single numbers, and the mean loss since the last call."""
        numbers = {"train_loss": self._loss / self._losses} if self._losses else {}
        numbers |= {
            name: value
            for name, value in figures.items()
            if name not in ("epoch", "step")
            and (isinstance(value, int | float) or getattr(value, "shape", None) == ())
        }
        self._loss, self._losses = 0.0, 0
        if self.job and self.folder and numbers:
            self.job.record(numbers)


def _as_path(value: Any) -> str:
    if not isinstance(value, os.PathLike):
        raise UsageError(
            f"Workers cannot send each other a {type(value).__name__}. Send numbers, text, paths, "
            "or lists and dictionaries of those."
        )
    return os.fspath(value)
