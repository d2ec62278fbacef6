"""One worker's whole state: what a checkpoint holds, and what a newcomer is given."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from looseknit.errors import UsageError
from looseknit.job.agreement import saved_buffers
from looseknit.job.packing import pack, unpack
from looseknit.job.position import Position
from looseknit.job.random_states import random_states
from looseknit.job.worker import Worker

FORMAT_VERSION = 1
Snapshot = dict[str, Any]


def take_snapshot(worker: Worker, with_mixer: bool = True, **more: Any) -> bytes:
    """Frozen weights are left out: the script that resumes loads them as the first one did."""
    groups, state = worker.after_batches or schedules(worker)
    return pack(
        {
            "format_version": FORMAT_VERSION,
            "facts": worker.facts,
            "position": asdict(worker.position),
            "parameters": worker.trainable,
            "buffers": saved_buffers(worker.model),
            "optimizer": worker.optimizer.state_dict() | {"param_groups": groups},
            "optimizer_class": type(worker.optimizer).__name__,
            "state": state,
            "random": random_states(worker.weights.scratch.device),
            "mixer": worker.mixer.state_dict() if with_mixer else None,
        }
        | more
    )


def schedules(worker: Worker) -> tuple[Any, dict[str, Any]]:
    """What the end of an epoch's body may advance: the optimizer's rates, and the user's state."""
    state = {name: part.state_dict() for name, part in worker.state.items()}
    return worker.optimizer.state_dict()["param_groups"], state


def open_snapshot(data: bytes, source: str) -> Snapshot:
    snapshot: Snapshot = unpack(data)
    if snapshot["format_version"] > FORMAT_VERSION:
        raise UsageError(f"{source} is from a later looseknit. Upgrade to read it.")
    return snapshot


def is_sound(worker: Worker) -> bool:
    """Whether its state is fit to keep, or to hand on."""
    moments = [value for state in worker.optimizer.state.values() for value in _tensors(state)]
    others = [*moments, *saved_buffers(worker.model).values()]
    return worker.weights.are_finite() and not any(tensor.isnan().any() for tensor in others)


@torch.no_grad()
def load_parameters(worker: Worker, snapshot: Snapshot) -> None:
    for name, parameter in worker.trainable.items():
        parameter.copy_(snapshot["parameters"][name])


@torch.no_grad()
def load_training_state(worker: Worker, snapshot: Snapshot) -> None:
    """All but the parameters, the random states and the mixer's."""
    for name, buffer in saved_buffers(worker.model).items():
        buffer.copy_(snapshot["buffers"][name])
    for name, part in worker.state.items():
        part.load_state_dict(snapshot["state"][name])
    worker.optimizer.load_state_dict(snapshot["optimizer"])
    worker.position = Position(**snapshot["position"])
    worker.entering = worker.position.in_epochs
    worker.roster.own.steps = worker.position.steps


def _tensors(state: Any) -> list[Tensor]:
    values = state.values() if isinstance(state, dict) else [state]
    return [value for value in values if isinstance(value, Tensor)]
