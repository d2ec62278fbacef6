"""What the server and its clients send each other: JSON fields and tensors, as safetensors."""

import json
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from looseknit.errors import LooseknitError, quoted

_FIELDS = "(fields)"


class RefusedError(LooseknitError):
    """A message is not what the protocol allows. Says what is wrong, and not with whose."""


@dataclass(frozen=True)
class Payload:
    fields: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def encode(self) -> bytes:
        text = torch.frombuffer(bytearray(json.dumps(self.fields).encode()), dtype=torch.uint8)
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.tensors.items()}
        return safetensors.torch.save(tensors | {_FIELDS: text})

    @staticmethod
    def decode(data: bytes) -> "Payload":
        try:
            tensors = safetensors.torch.load(data)
            return Payload(dict(**json.loads(tensors.pop(_FIELDS).numpy().tobytes())), tensors)
        except (safetensors.SafetensorError, ValueError, LookupError, TypeError, RuntimeError):
            raise RefusedError("it is damaged, or is not a message of looseknit's") from None

    def count(self, name: str, least: int, most: int) -> int:
        if type(value := self.fields.get(name)) is not int or not least <= value <= most:
            raise RefusedError(f"its {name} is not a whole number from {least} to {most}")
        return value

    def tensor(self, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        if (tensor := self.tensors.get(name)) is None:
            raise RefusedError(f"it has no {name}")
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            raise RefusedError(
                f"its {name} is {form(tensor.dtype, tensor.shape)}, not {form(dtype, shape)}"
            )
        return tensor

    def require_only(self, names: set[str]) -> None:
        for name in sorted(self.tensors.keys() - names):
            raise RefusedError(f"it has {quoted(name)}, which the model has not")


def form(dtype: torch.dtype, shape: tuple[int, ...]) -> str:
    return f"{str(dtype).removeprefix('torch.')} {list(shape)}"
