"""What crosses a link. In NumPy, whose small operations cost a fraction of torch's."""

import struct
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_HEADER = struct.Struct("<qdd")
_SENT = struct.Struct("<d")


@dataclass(frozen=True)
class Message:
    """The body's length, a number whose meaning is the sender's, when it was sent, the body."""

    data: NDArray[np.uint8]
    filled: torch.cuda.Event | None = None
    """If a GPU is still writing the body. The link waits for it, so that the sender need not."""

    @classmethod
    def blank(cls, length: int, number: float = 0.0, pinned: bool = False) -> "Message":
        """With a body to fill. Pin it if it is filled from, or read into, a GPU."""
        size = _HEADER.size + length
        if pinned:
            data = torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()
        else:
            data = np.empty(size, np.uint8)
        _HEADER.pack_into(data.data, 0, length, number, 0.0)
        return cls(data)

    @classmethod
    def of_vector(cls, vector: Tensor, number: float = 0.0) -> "Message":
        message = cls.blank(vector.nbytes, number, pinned=vector.is_cuda)
        message.vector(vector.dtype).copy_(vector)
        return message

    @property
    def number(self) -> float:
        return float(_HEADER.unpack_from(self.data.data)[1])

    @property
    def sent_at(self) -> float:
        """By the sender's clock, which is not the receiver's."""
        return float(_HEADER.unpack_from(self.data.data)[2])

    def stamp(self, now: float) -> None:
        _SENT.pack_into(self.data.data, _HEADER.size - _SENT.size, now)

    @property
    def body(self) -> NDArray[np.uint8]:
        return self.data[_HEADER.size : _HEADER.size + _HEADER.unpack_from(self.data.data)[0]]

    def vector(self, dtype: torch.dtype) -> Tensor:
        """A view of the body."""
        return torch.from_numpy(self.body).view(dtype)
