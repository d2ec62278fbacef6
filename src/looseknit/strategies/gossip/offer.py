"""One end's half of a swap, and how it crosses a link."""

import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from looseknit.cluster.transport.message import Message
from looseknit.strategies.gossip.codec import Format

_HEAD = struct.Struct("<4fH")  # the terms, and how many formats follow
_FORMAT = struct.Struct("<HH")


class Terms(NamedTuple):
    share: float
    """Of the difference, by which the sender would have both ends move."""
    period: float
    """The fewest seconds between two swaps of a part that suit the sender."""
    delay: float
    rate: float
    """These two are of the messages that the sender receives."""


class Offer(NamedTuple):
    terms: Terms
    formats: Sequence[Format]
    code: Tensor
    """A code in each of those formats, end to end, on the model's device."""

    def message(self) -> Message:
        """From a GPU it is copied on the current stream, and not waited for."""
        formats, code = [_FORMAT.pack(*form) for form in self.formats], self.code
        head = b"".join([_HEAD.pack(*self.terms, len(formats)), *formats])
        message = Message.blank(len(head) + len(code), pinned=code.is_cuda)
        message.body[: len(head)] = np.frombuffer(head, np.uint8)
        torch.from_numpy(message.body[len(head) :]).copy_(code, non_blocking=True)
        if code.is_cuda:
            return replace(message, filled=torch.cuda.current_stream(code.device).record_event())
        return message

    @classmethod
    def read(cls, message: Message, device: torch.device) -> "Offer":
        body = message.body
        *terms, count = _HEAD.unpack_from(body.data)
        start = _HEAD.size + count * _FORMAT.size
        formats = list(map(Format._make, _FORMAT.iter_unpack(body[_HEAD.size : start].data)))
        code = torch.from_numpy(body[start:])
        if device.type == "cuda":  # torch keeps pinned memory until it is copied, if it knows it
            code = torch.empty_like(code, pin_memory=True).copy_(code)
        return cls(Terms(*terms), formats, code.to(device, non_blocking=True))
