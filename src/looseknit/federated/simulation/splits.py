"""Making clients out of data."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from looseknit.errors import UsageError
from looseknit.federated.client_examples import ClientExamples, Indices
from looseknit.federated.settings import SplitSettings
from looseknit.tasks.task import Examples, FullTask

_DEFAULT_CLIENTS = 10


def clients_from_files(
    task: FullTask, data: Sequence[str], settings: SplitSettings, seed: int
) -> dict[str, Examples]:
    owners = task.owners(data)
    if len(owners) > 1 and not settings.model_dump(exclude_none=True):
        stems = [Path(owner).name.split(".")[0] for owner in owners]
        names = stems if len(set(stems)) == len(owners) else owners
        if len(set(names)) < len(owners):
            raise UsageError("A file is named twice. Each is one client's.")
        return {
            name: task.read_training([owner]) for name, owner in zip(names, owners, strict=True)
        }
    if not settings.partition_by:
        return dealt(task.read_training(data), settings, seed)
    whole, cells = task.read_by_column(data, settings.partition_by)
    rows = defaultdict(list)
    for row, cell in enumerate(cells):
        rows[cell.strip()].append(row)
    return {name: ClientExamples(whole, np.array(indices)) for name, indices in rows.items()}


def dealt(whole: Examples, settings: SplitSettings, seed: int) -> dict[str, Examples]:
    count, random = settings.clients or _DEFAULT_CLIENTS, np.random.default_rng(seed)
    if count > len(whole):
        raise UsageError(f"{len(whole):,} examples are too few for {count:,}. Lower --clients.")
    order = random.permutation(len(whole))
    if settings.dirichlet:
        shares = by_dirichlet(order, _classes(whole)[order], count, settings.dirichlet, random)
    else:
        shares = np.array_split(order, count)
    return {
        f"client{n:0{len(str(count - 1))}}": ClientExamples(whole, s) for n, s in enumerate(shares)
    }


def by_dirichlet(
    indices: Indices, classes: Indices, count: int, alpha: float, random: np.random.Generator
) -> list[Indices]:
    """Hsu et al.'s skew of labels. Each client first gets one example, so that none is empty."""
    owners = np.arange(len(indices))
    for label in np.unique(classes[count:]):
        members = count + np.flatnonzero(classes[count:] == label)
        owners[members] = random.choice(count, len(members), p=random.dirichlet([alpha] * count))
    ends = np.cumsum(np.bincount(owners))
    return np.split(indices[np.argsort(owners, kind="stable")], ends[:-1])


def _classes(examples: Examples) -> Indices:
    known = getattr(examples, "targets", None)
    targets = np.array([examples[n][1] for n in range(len(examples))] if known is None else known)
    if targets.ndim != 1 or targets.dtype.kind not in "iub":
        raise UsageError("--dirichlet needs targets that are classes.")
    return targets
