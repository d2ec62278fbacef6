"""One worker's whole state: what a checkpoint holds, and what a newcomer is given."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import IO, Any

from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from looseknit.errors import UsageError
from looseknit.job.data.position import Position
from looseknit.job.data.random_states import random_states
from looseknit.job.worker import Worker
from looseknit.replica.packing import load, pack, unpack

FORMAT_VERSION = 1
Snapshot = dict[str, Any]
"""Its tensors are still in its file, until they are given to `load`."""


def take_snapshot(
    worker: Worker, with_mixer: bool = True, **more: Any
) -> Iterator[bytes | memoryview]:
    """Nothing is copied, so write it all out before the worker goes on.

    Frozen weights are left out: the script that resumes loads them as the first one did.
    """
    replica = worker.replica
    groups, state = worker.after_batches or schedules(worker)
    first, *others = map(_with_groups, replica.optimizers.state_dicts(), groups)
    return pack(
        {
            "format_version": FORMAT_VERSION,
            "facts": worker.facts,
            "setup": asdict(worker.setup),
            "position": asdict(worker.position),
            "parameters": replica.trainable,
            "buffers": replica.buffers.current(),
            "extra_states": replica.buffers.extra_states(),
            "optimizer": first,
            "other_optimizers": others,
            "optimizer_class": replica.optimizers.kind,
            "state": state,
            "random": random_states(replica.weights.device),
            "mixer": worker.mixer.state_dict() if with_mixer else None,
        }
        | more
    )


def schedules(worker: Worker) -> tuple[list[Any], dict[str, Any]]:
    """What the end of an epoch's body may advance: the optimizers' rates, and the user's state."""
    state = {name: part.state_dict() for name, part in worker.state.items()}
    return [each.get("param_groups") for each in worker.replica.optimizers.state_dicts()], state


def open_snapshot(file: IO[bytes], source: str) -> Snapshot:
    snapshot: Snapshot = unpack(file)
    if snapshot["format_version"] > FORMAT_VERSION:
        raise UsageError(f"{source} is from a later looseknit. Upgrade to read it.")
    return snapshot


def load_training_state(worker: Worker, snapshot: Snapshot, own: Snapshot | None = None) -> None:
    """All but the parameters, the random states and the mixer's.

    Given this worker's `own`, only the place in the loop and the schedules are the other's.
    """
    replica, own = worker.replica, own or snapshot
    replica.buffers.load(own["buffers"])
    replica.buffers.load_extra_states(own.get("extra_states", {}))
    for name, part in worker.state.items():
        # Only a module's tensors are known to be its own, and so safe to overwrite.
        into = part.state_dict() if isinstance(part, nn.Module) else None
        source = snapshot if isinstance(part, LRScheduler) else own
        part.load_state_dict(load(source["state"][name], into=into))
    groups = (each.get("param_groups") for each in _optimizers(snapshot))
    replica.optimizers.load(list(map(_with_groups, _optimizers(own), groups)))
    worker.position = Position(**snapshot["position"])
    worker.group.own.steps = worker.position.steps


def _optimizers(snapshot: Snapshot) -> list[dict[str, Any]]:
    return [snapshot["optimizer"], *snapshot.get("other_optimizers", ())]


def _with_groups(state: dict[str, Any], groups: Any) -> dict[str, Any]:
    return state if groups is None else state | {"param_groups": groups}
