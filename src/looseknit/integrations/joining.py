"""`distribute`, for a loop that another library runs and counts."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

from torch import nn
from torch.optim import Optimizer

from looseknit.cluster.placement import find_placement
from looseknit.cluster.reports import briefing, own_life
from looseknit.errors import UsageError
from looseknit.job import Job, distribute
from looseknit.strategies.base import Strategy
from looseknit.strategies.registry import create_strategy


@dataclass(frozen=True)
class JobOptions:
    strategy: str | Strategy
    min_workers: int | None
    timeout: float
    patience: float

    def __post_init__(self) -> None:
        named = self.strategy
        if (create_strategy(named) if isinstance(named, str) else named).name == "allreduce":
            raise UsageError("allreduce is DDP, which this library runs by itself. Choose another.")
        if own_life():
            raise UsageError(
                "A restarted worker cannot find its place in this library's loop. "
                "Leave --max-restarts out: the other workers go on without it."
            )
        if (found := briefing()) and (place := find_placement()) and place.rank >= found.founders:
            raise UsageError(
                "A worker cannot join this library's loop, which would begin its schedule at step "
                "0. Stop the job, and resume it with more workers."
            )

    def job(self, model: nn.Module, optimizer: Optimizer, step: int) -> AbstractContextManager[Job]:
        """All begin with worker 0's weights, so all must have resumed from the same `step`."""
        settings = {"for the step of the checkpoint that it resumes from": step}
        return distribute(model, optimizer, settings=settings, **vars(self))
