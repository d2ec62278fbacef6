"""Running a model over examples, in full precision."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from looseknit.errors import quoted
from looseknit.job import Job
from looseknit.job.data.batches import IndexedBatches
from looseknit.tasks import roc
from looseknit.tasks.task import Examples, FullTask


def batches_in_order(examples: Examples, size: int, **options: Any) -> Iterator[Any]:
    indices = range(len(examples))
    plan = ((first, list(indices[first : first + size])) for first in indices[::size])
    return (batch for _, batch in IndexedBatches(examples, **options).read(0, plan))


def outputs_of(model: nn.Module, batches: Iterable[Any]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each batch's outputs and targets."""
    device = next(model.parameters()).device
    model.eval()
    for inputs, targets in batches:
        with torch.no_grad():
            outputs = model(inputs.to(device, non_blocking=True))
        yield outputs, targets.to(device)


def score(
    task: FullTask,
    model: nn.Module,
    batches: Iterable[Any],
    job: Job | None = None,
    distinct: int | None = None,
) -> dict[str, float]:
    """The task's metrics, and `examples`. With a `job`, over every worker's batches.

    Those after the first `distinct` are run only to keep a sharded model's other workers company.
    """
    totals = score_totals(task, model, batches, distinct)
    return figures_from(task, job.sum(totals) if job else totals)


def score_totals(
    task: FullTask, model: nn.Module, batches: Iterable[Any], distinct: int | None = None
) -> dict[str, Tensor]:
    """Sums over the examples. Those of several workers or sites add up, name by name."""
    totals = {"examples": torch.zeros(1, dtype=torch.float64)}
    for number, (outputs, targets) in enumerate(outputs_of(model, batches)):
        if distinct is not None and number >= distinct:
            continue
        totals["examples"] += len(targets)
        for name, values in task.scores(outputs, targets).items():
            if name == roc.ROC:
                sums = roc.count(values)
            else:
                sums = values.reshape(len(targets), -1).sum(dim=0, dtype=torch.float64).cpu()
            totals[name] = totals.get(name, 0) + sums
    return totals


def figures_from(task: FullTask, totals: Mapping[str, Any]) -> dict[str, float]:
    sums = {name: torch.as_tensor(total, dtype=torch.float64) for name, total in totals.items()}
    examples = int(sums.pop("examples"))
    of_roc = roc.figures(sums.pop(roc.ROC)) if roc.ROC in sums else {}
    means = {
        f"{name}.{position}" if len(total) > 1 else name: mean
        for name, total in sums.items()
        for position, mean in enumerate((total / max(examples, 1)).tolist())
    }
    return {"examples": examples} | task.conclude(means) | of_roc


def in_words(metrics: dict[str, Any]) -> str:
    """Figures named KIND/GROUP/NAME follow as a table, with a row for each group."""
    shown = [name for name in metrics if name not in ("examples", "train_loss") and "/" not in name]
    scores = ", ".join(f"{name} {metrics[name]:.4f}" for name in shown)
    words = f"{scores} on {metrics['examples']:,} examples"
    groups = [name.removesuffix("/examples") for name in metrics if name.endswith("/examples")]
    if not groups:
        return words
    rows = [["", "examples", *shown]]
    for group in groups:
        title, count = quoted(group.replace("/", " ", 1))[1:-1], metrics[f"{group}/examples"]
        rows.append([title, f"{count:,}", *(f"{metrics[f'{group}/{n}']:.3f}" for n in shown)])
    first, *widths = (max(map(len, column)) + 2 for column in zip(*rows, strict=True))
    lines = (row[0].ljust(first) + "".join(map(str.rjust, row[1:], widths)) for row in rows)
    return "\n".join([words, "", *lines])
