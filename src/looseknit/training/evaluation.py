"""Running a model over examples, in full precision."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from looseknit.job import Job
from looseknit.tasks.task import Task


def outputs_of(model: nn.Module, batches: Iterable[Any]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each batch's outputs and targets."""
    device = next(model.parameters()).device
    model.eval()
    for inputs, targets in batches:
        with torch.no_grad():
            outputs = model(inputs.to(device, non_blocking=True))
        yield outputs, targets.to(device)


def score(
    task: Task, model: nn.Module, batches: Iterable[Any], job: Job | None = None
) -> dict[str, float]:
    """The task's metrics, and `examples`. With a `job`, over every worker's batches."""
    totals: dict[str, float] = defaultdict(float, examples=0)
    for outputs, targets in outputs_of(model, batches):
        totals["examples"] += len(targets)
        for name, values in task.scores(outputs, targets).items():
            totals[name] += values.sum(dtype=torch.float64).item()
    if job:
        totals = job.sum(totals)
    examples = totals.pop("examples")
    return {"examples": int(examples)} | {
        name: total / max(examples, 1) for name, total in totals.items()
    }


def in_words(metrics: dict[str, Any]) -> str:
    shown = ("accuracy", "top5", "logloss")
    scores = ", ".join(f"{name} {metrics[name]:.4f}" for name in shown if name in metrics)
    return f"{scores} on {metrics['examples']:,} examples"
