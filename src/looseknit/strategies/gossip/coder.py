"""A part's vector as one code, by the quickest means that its device has."""

from collections.abc import Iterator, Sequence
from types import ModuleType

import torch
from torch import Tensor

from looseknit.replica import Weights
from looseknit.strategies.gossip import codec
from looseknit.strategies.gossip.codec import BLOCK, Format, Shape
from looseknit.strategies.gossip.stacks import Part

_WORTH_KERNELS = 1 << 17  # weights; Numba takes a second to load


class Coder:
    def __init__(self, weights: Weights, seed: int) -> None:
        self._generator = torch.Generator(weights.device).manual_seed(seed)
        suited = weights.device.type == "cpu" and weights.dtype == torch.float32
        self._kernels = _load_kernels() if suited and weights.count >= _WORTH_KERNELS else None

    def encode(self, vector: Tensor, part: Part, formats: Sequence[Format]) -> Tensor:
        size = sum(map(Format.size, formats, part.shapes(len(formats))))
        code = torch.empty(size, dtype=torch.uint8, device=vector.device)
        for values, piece, shape, form in _pieces(vector, code, part, formats):
            if form.levels and self._kernels and not form.rank:
                self._kernels.encode(values, form, piece)
            elif form.levels:
                piece.copy_(codec.encode(values, shape, form, self._generator))
        return code

    def decode(self, code: Tensor, part: Part, formats: Sequence[Format], out: Tensor) -> None:
        for values, piece, shape, form in _pieces(out, code, part, formats):
            if form.levels and self._kernels and not form.rank:
                self._kernels.decode(piece, form, values)
            else:
                codec.decode(piece, shape, form, values)


def _pieces(
    vector: Tensor, code: Tensor, part: Part, formats: Sequence[Format]
) -> Iterator[tuple[Tensor, Tensor, Shape, Format]]:
    shapes = part.shapes(len(formats))
    vectors = vector.split_with_sizes([shape.length for shape in shapes])
    codes = code.split_with_sizes(list(map(Format.size, formats, shapes)))
    return zip(vectors, codes, shapes, formats, strict=True)


def _load_kernels() -> ModuleType:
    """Now, since a pause in training would pass for a congested link."""
    from looseknit.strategies.gossip import kernels

    values, form = torch.zeros(BLOCK, dtype=torch.float32, device="cpu"), Format(3)
    code = values.new_empty(form.size(Shape(1, 1, BLOCK)), dtype=torch.uint8)
    kernels.encode(values, form, code)
    kernels.decode(code, form, values)
    return kernels
