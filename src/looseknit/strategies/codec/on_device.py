"""The codec as tensor operations, so that only the coded bytes leave a GPU."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from looseknit.strategies.codec.layout import BLOCK, STEPS, WIDTHS, Coded

_BLOCKS_AT_ONCE = 1 << 13  # bounds the temporaries, at 8 MB each


def spreads(x: Tensor, reference: Tensor) -> NDArray[np.float32]:
    pieces = (vector.view(-1, BLOCK).split(_BLOCKS_AT_ONCE) for vector in (x, reference))
    norms = [(ours - theirs).float().norm(dim=1) for ours, theirs in zip(*pieces, strict=True)]
    return (torch.cat(norms) / BLOCK**0.5).cpu().numpy()


def quantize(x: Tensor, reference: Tensor, spreads: NDArray[np.float32], out: Coded) -> None:
    x, reference = x.view(-1, BLOCK), reference.view(-1, BLOCK)
    widths, host_scales, host_codes = map(torch.from_numpy, out)
    scales, codes = (torch.empty_like(part, device=x.device) for part in (host_scales, host_codes))
    block_spreads = torch.from_numpy(spreads).to(x.device)
    shifts = torch.arange(8, dtype=torch.uint8, device=x.device)
    for width, blocks, scale_places, code_rows in _groups(widths, x.device):
        difference = (x[blocks] - reference[blocks]).float()
        per_unit = 1 / (float(STEPS[width]) * block_spreads[blocks, None])
        levels = (difference * per_unit).floor_().add_(2 ** (width - 1)).clamp_(0, 2**width - 1)
        centred = levels - (2**width - 1) / 2
        scales[scale_places] = (difference * centred).sum(1) / centred.square().sum(1)
        planes = (levels.to(torch.uint8)[:, None] >> shifts[:width, None]) & 1
        codes[code_rows] = (planes.unflatten(2, (-1, 8)) << shifts).sum(3, dtype=torch.uint8)
    host_scales.copy_(scales)
    host_codes.copy_(codes)


def mix(x: Tensor, reference: Tensor, ours: Coded, theirs: Coded, share: float) -> None:
    for coded, signed_share in ((ours, -share), (theirs, share)):
        for blocks, values in _decode(coded, x.device):
            x.view(-1, BLOCK).index_add_(0, blocks, values.to(x.dtype), alpha=signed_share)
            reference.view(-1, BLOCK).index_add_(0, blocks, values.to(x.dtype), alpha=0.5)


def _decode(coded: Coded, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    widths, scales, codes = map(torch.from_numpy, coded)
    scales, codes = scales.to(device), codes.to(device)
    shifts = torch.arange(8, dtype=torch.uint8, device=device)
    for width, blocks, scale_places, code_rows in _groups(widths, device):
        planes = ((codes[code_rows].unsqueeze(3) >> shifts) & 1).flatten(2)
        levels = (planes << shifts[:width, None]).sum(1, dtype=torch.uint8)
        yield blocks, (levels - (2**width - 1) / 2) * scales[scale_places, None]


def _groups(widths: Tensor, device: torch.device) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
    """Blocks of one width, with the places of their scales and of their rows of codes."""
    scale_places, first_rows = (widths > 0).cumsum(0) - 1, widths.cumsum(0) - widths
    for width in WIDTHS:
        for blocks in (widths == width).nonzero().flatten().split(_BLOCKS_AT_ONCE):
            if len(blocks):
                rows = first_rows[blocks, None] + torch.arange(width)
                yield width, blocks.to(device), scale_places[blocks].to(device), rows.to(device)
