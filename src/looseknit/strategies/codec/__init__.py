"""Compresses the difference of two vectors to a given size, spending bits where it is largest.

Each block of 256 numbers gets 0 to 6 bits a number, and one scale. A block of width b
holds codes k from 0 to 2^b - 1, which stand for scale * (k - (2^b - 1) / 2). The scale is fitted by
least squares, so what is left over is never longer than the difference was.

On the wire: a byte of width for every block, padded to a multiple of four; a float32 scale for
each block that has bits; then those blocks' codes.
"""

from types import ModuleType

from torch import Tensor

from looseknit.cluster.message import Message
from looseknit.strategies.codec import on_cpu, on_device
from looseknit.strategies.codec.allocation import allocate_widths
from looseknit.strategies.codec.layout import BLOCK, Coded, coded_bytes


def encode(x: Tensor, reference: Tensor, budget: int, number: float = 0.0) -> Message:
    """A message for `x - reference`, whose scales and codes take at most `budget` bytes."""
    kernels = _kernels(x)
    spreads = kernels.spreads(x, reference)
    widths = allocate_widths(spreads, budget)
    message = Message.blank(coded_bytes(widths), number, pinned=x.is_cuda)
    kernels.quantize(x, reference, spreads, Coded.create(message.body, widths))
    return message


def mix(x: Tensor, reference: Tensor, ours: Message, theirs: Message, share: float) -> None:
    """With both messages decoded: x += share * (theirs - ours), reference += their mean."""
    blocks = x.numel() // BLOCK
    coded = Coded.view(ours.body, blocks), Coded.view(theirs.body, blocks)
    _kernels(x).mix(x, reference, *coded, share)


def _kernels(x: Tensor) -> ModuleType:
    return on_cpu if x.is_cpu else on_device
