"""`distribute`, for a loop that another library runs and counts."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

from torch import nn
from torch.optim import Optimizer

from looseknit.cluster.reports import own_life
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

    def job(self, model: nn.Module, optimizer: Optimizer) -> AbstractContextManager[Job]:
        return distribute(model, optimizer, **vars(self))
