"""A client's update as a message: whole, or as its largest values in 8 bits."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from looseknit.federated.layout import Layout, State, TensorSlot
from looseknit.federated.messages import Payload, RefusedError

MOST_EXAMPLES = 1 << 29
_LEVELS = 127


class Update(NamedTuple):
    change: Tensor
    """float32, as the `Layout` has it."""
    examples: int
    loss: float


def pack(change: Tensor, layout: Layout, share: float | None) -> State:
    """With a `share`, each parameter is a bit for each value, those that are kept, and a scale."""
    tensors = layout.parts(change)
    if share is None:
        return tensors
    sizes = change[: layout.parameters].abs().nan_to_num_(math.inf).numpy()
    left_out = layout.parameters - math.ceil(share * layout.parameters)
    least = max(np.partition(sizes, left_out)[left_out], np.finfo(np.float32).tiny)
    for name, _, span in layout.trained:
        values = tensors.pop(name).flatten()[torch.from_numpy(kept := sizes[span] >= least)]
        scale = values.abs().max() / _LEVELS if len(values) else torch.zeros(())
        tensors[f"{name}/kept"] = torch.from_numpy(np.packbits(kept))
        tensors[f"{name}/values"] = (values / scale).round().to(torch.int8)
        tensors[f"{name}/scale"] = scale
    return tensors


def unpack(message: Payload, layout: Layout, sparse: bool) -> State:
    """Refuses whatever does not fit the model, or is not finite."""
    packed, whole = (layout.trained, layout.buffers) if sparse else ([], layout.entries)
    names = {f"{entry.name}/{part}" for entry in packed for part in ("kept", "values", "scale")}
    message.require_only(names | {entry.name for entry in whole})
    parts = {entry.name: _expanded(message, entry) for entry in packed}
    parts |= {name: message.tensor(name, torch.float32, *shape) for name, shape, _ in whole}
    require_finite(parts)
    return parts


def require_finite(parts: State) -> None:
    for name, part in parts.items():
        if not math.isfinite(part.sum()):
            raise RefusedError(f"its {name} has NaN or infinity")


def shrinkage(parts: State, clip: float) -> float:
    """The factor that brings them within that norm."""
    norms = (torch.linalg.vector_norm(part, dtype=torch.float64) for part in parts.values())
    return clip / max(math.hypot(*map(float, norms)), clip)


def _expanded(message: Payload, entry: TensorSlot) -> Tensor:
    name, size = entry.name, entry.shape.numel()
    bits = message.tensor(f"{name}/kept", torch.uint8, (size + 7) // 8).numpy()
    kept = torch.from_numpy(np.unpackbits(bits, count=size)).bool()
    values = message.tensor(f"{name}/values", torch.int8, int(kept.sum()))
    scaled = values * message.tensor(f"{name}/scale", torch.float32)
    return torch.zeros(size).masked_scatter_(kept, scaled).view(entry.shape)
