"""The safetensors format, written and read a fragment at a time.

The library builds a whole file in memory to write it, and maps a whole file to read it. Either
costs as much resident memory as the tensors themselves.
"""

import itertools
import json
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO

import torch
from torch import Tensor

from looseknit.errors import UsageError
from looseknit.replica.fragments import bytes_of, pieces_of

_HEADER_LENGTH = struct.Struct("<Q")
# In the library's order: the widest go first, which aligns every tensor.
_NAMES = {
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float64: "F64",
    torch.complex64: "C64",
    torch.float32: "F32",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()}


@dataclass(frozen=True)
class Deferred:
    """A tensor that is fetched only when its turn comes to be written."""

    dtype: torch.dtype
    shape: torch.Size
    fetch: Callable[[], Tensor]


def serialize(tensors: Mapping[str, Tensor | Deferred]) -> Iterator[bytes | memoryview]:
    """The file's bytes. They are read from the tensors as they are asked for, so ask at once."""
    for name, tensor in tensors.items():
        if tensor.dtype not in _NAMES:
            raise UsageError(f"Tensor {name} is {tensor.dtype}, which safetensors cannot hold.")
    names = sorted(tensors, key=lambda name: (list(_NAMES).index(tensors[name].dtype), name))
    entries, end = {}, 0
    for name in names:
        tensor = tensors[name]
        offsets = [end, end := end + tensor.shape.numel() * tensor.dtype.itemsize]
        entries[name] = dict(dtype=_NAMES[tensor.dtype], shape=tensor.shape, data_offsets=offsets)
    header = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    header += b" " * (-len(header) % 8)
    fetched = (t.fetch() if isinstance(t := tensors[name], Deferred) else t for name in names)
    bodies = itertools.chain.from_iterable(map(bytes_of, fetched))
    return itertools.chain([_HEADER_LENGTH.pack(len(header)) + header], bodies)


@dataclass(frozen=True)
class Stored:
    """A tensor that is still in its file, which must stay open."""

    file: IO[bytes]
    offset: int
    dtype: torch.dtype
    shape: torch.Size

    def pieces(self, target: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views that make up `target`, each with the numbers that are stored for it."""
        self.file.seek(self.offset)
        for view in pieces_of(target):
            data = torch.empty(view.numel() * self.dtype.itemsize, dtype=torch.uint8)
            if self.file.readinto(data.numpy()) != len(data):  # type: ignore[attr-defined]
                raise EOFError("The file ends in the middle of a tensor.")
            yield view, data.view(self.dtype).view(view.shape)

    def copy_to(self, target: Tensor) -> Tensor:
        for view, values in self.pieces(target):
            view.copy_(values)
        return target


def read_header(file: IO[bytes]) -> dict[str, Stored]:
    file.seek(0)
    (length,) = _HEADER_LENGTH.unpack(file.read(_HEADER_LENGTH.size))
    entries, start = json.loads(file.read(length)), _HEADER_LENGTH.size + length
    return {
        name: Stored(
            file, start + e["data_offsets"][0], _DTYPES[e["dtype"]], torch.Size(e["shape"])
        )
        for name, e in entries.items()
    }
