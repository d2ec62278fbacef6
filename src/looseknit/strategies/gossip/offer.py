"""One end's half of a swap, and how it crosses a link."""

import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from looseknit.cluster.message import Message
from looseknit.strategies.gossip.codec import Format
from looseknit.strategies.gossip.stacks import Part

_TERMS = struct.Struct("<4f")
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
    codes: Sequence[Tensor]
    """For each stack of the part, on the model's device."""

    def message(self) -> Message:
        """From a GPU it is copied on the current stream, and not waited for."""
        head = _TERMS.pack(*self.terms) + b"".join(_FORMAT.pack(*form) for form in self.formats)
        codes = torch.cat(list(self.codes))
        message = Message.blank(len(head) + len(codes), pinned=codes.is_cuda)
        message.body[: len(head)] = np.frombuffer(head, np.uint8)
        torch.from_numpy(message.body[len(head) :]).copy_(codes, non_blocking=True)
        if codes.is_cuda:
            return replace(message, filled=torch.cuda.current_stream(codes.device).record_event())
        return message

    @classmethod
    def read(cls, message: Message, part: Part, device: torch.device) -> "Offer":
        head = message.body[: _head_size(part)].tobytes()
        formats = list(map(Format._make, _FORMAT.iter_unpack(head[_TERMS.size :])))
        sizes = [form.size(s.shape) for form, s in zip(formats, part.stacks, strict=True)]
        codes = torch.from_numpy(message.body[len(head) :])
        if device.type == "cuda":  # torch keeps pinned memory until it is copied, if it knows it
            codes = torch.empty_like(codes, pin_memory=True).copy_(codes)
        codes = codes.to(device, non_blocking=True)
        return cls(Terms(*_TERMS.unpack_from(head)), formats, codes.split(sizes))


def message_size(part: Part, form: Format) -> int:
    return _head_size(part) + sum(form.size(stack.shape) for stack in part.stacks)


def _head_size(part: Part) -> int:
    return _TERMS.size + _FORMAT.size * len(part.stacks)
