"""One worker's whole state: what a checkpoint holds, and what a newcomer is given."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import IO, Any

from torch import nn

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
    return pack(
        {
            "format_version": FORMAT_VERSION,
            "facts": worker.facts,
            "setup": asdict(worker.setup),
            "position": asdict(worker.position),
            "parameters": replica.trainable,
            "buffers": replica.buffers(),
            "optimizer": replica.optimizer.state_dict() | {"param_groups": groups},
            "optimizer_class": type(replica.optimizer).__name__,
            "state": state,
            "random": random_states(replica.weights.device),
            "mixer": worker.mixer.state_dict() if with_mixer else None,
        }
        | more
    )


def schedules(worker: Worker) -> tuple[Any, dict[str, Any]]:
    """What the end of an epoch's body may advance: the optimizer's rates, and the user's state."""
    state = {name: part.state_dict() for name, part in worker.state.items()}
    return worker.replica.optimizer.state_dict()["param_groups"], state


def open_snapshot(file: IO[bytes], source: str) -> Snapshot:
    snapshot: Snapshot = unpack(file)
    if snapshot["format_version"] > FORMAT_VERSION:
        raise UsageError(f"{source} is from a later looseknit. Upgrade to read it.")
    return snapshot


def load_training_state(worker: Worker, snapshot: Snapshot) -> None:
    """All but the parameters, the random states and the mixer's."""
    worker.replica.load_buffers(snapshot["buffers"])
    for name, part in worker.state.items():
        # Only a module's tensors are known to be its own, and so safe to overwrite.
        own = part.state_dict() if isinstance(part, nn.Module) else None
        part.load_state_dict(load(snapshot["state"][name], into=own))
    worker.replica.load_optimizer(snapshot["optimizer"])
    worker.position = Position(**snapshot["position"])
    worker.group.own.steps = worker.position.steps
