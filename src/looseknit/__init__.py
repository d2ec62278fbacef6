"""Train one model on machines that are slow to reach, unreliable, or may not share data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from looseknit.errors import LooseknitError, UsageError, WorkerLostError
from looseknit.redaction import redact_logs

if TYPE_CHECKING:
    from looseknit import optim, strategies
    from looseknit.cluster.mesh import replica_mesh, worker
    from looseknit.job import Job, distribute, push_sum
    from looseknit.predictor import Predictor, load
    from looseknit.tasks.task import Task

__all__ = [
    "Job",
    "LooseknitError",
    "Predictor",
    "Task",
    "UsageError",
    "WorkerLostError",
    "distribute",
    "load",
    "optim",
    "push_sum",
    "replica_mesh",
    "strategies",
    "worker",
]

redact_logs()


def __getattr__(name: str) -> Any:
    # These need torch, which takes seconds to import.
    if name in ("optim", "strategies"):
        return import_module(f"looseknit.{name}")
    if name in ("Predictor", "load"):
        return getattr(import_module("looseknit.predictor"), name)
    if name in ("replica_mesh", "worker"):
        return getattr(import_module("looseknit.cluster.mesh"), name)
    if name == "Task":
        return import_module("looseknit.tasks.task").Task
    if name in __all__:
        return getattr(import_module("looseknit.job"), name)
    raise AttributeError(f"module 'looseknit' has no attribute {name!r}")
