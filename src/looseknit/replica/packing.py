"""Nested state as one safetensors file: the tensors, and a JSON tree that points to them."""

import io
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from looseknit.errors import UsageError
from looseknit.replica.fragments import as_real, dense_parts, dense_strides, local
from looseknit.replica.shards import stored_for
from looseknit.replica.tensor_file import Deferred, Stored, read_header, serialize

_TREE = "tree"
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


@dataclass(frozen=True)
class Packed:
    """A tensor that has yet to be loaded. Complex numbers are stored as pairs of real ones."""

    stored: Stored
    strides: tuple[int, ...]
    is_complex: bool = False

    def fits(self, tensor: Any) -> bool:
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_conj():
            return False
        real, stored = as_real(tensor), self.stored
        theirs = (stored.dtype, stored.shape, self.strides, self.is_complex)
        return (real.dtype, real.shape, real.stride(), tensor.is_complex()) == theirs

    def copy_to(self, tensor: Tensor) -> Tensor:
        self.stored.copy_to(as_real(tensor.detach()))
        return tensor

    def load(self, device: torch.device | None = None) -> Tensor:
        stored = self.stored
        real = torch.empty_strided(stored.shape, self.strides, dtype=stored.dtype, device=device)
        return self.copy_to(torch.view_as_complex(real) if self.is_complex else real)


def pack(state: Any) -> Iterator[bytes | memoryview]:
    """What cannot be saved is refused at once. Tensors are read as their bytes are asked for."""
    tensors: dict[str, Tensor | Deferred] = {}
    tree = json.dumps(_encode(state, tensors, "")).encode()
    tensors[_TREE] = torch.frombuffer(bytearray(tree), dtype=torch.uint8)
    return serialize(tensors)


def unpack(file: IO[bytes]) -> Any:
    """The state, with a `Packed` in place of each dense tensor."""
    tensors = read_header(file)
    tree = Packed(tensors[_TREE], strides=(1,)).load()
    return _decode(json.loads(tree.numpy().tobytes()), tensors)


def load(state: Any, into: Any = None, device: torch.device | None = None) -> Any:
    """Any part of what `unpack` gave, with its tensors read, and with the strides that they had.

    Where `into` has a tensor of the same kind under the same keys, that one is overwritten and
    returned, and a sharded one takes its part. Other tensors are new and on `device`, but for
    single numbers, which stay on the CPU.
    """
    if isinstance(state, Packed):
        if isinstance(into, Tensor) and local(into) is not into:
            stored_for(into, state.stored).copy_to(local(into).detach())
            return into
        if state.fits(into):
            return state.copy_to(into)
        return state.load(device if state.stored.shape else None)
    if isinstance(state, dict):
        own = into if isinstance(into, Mapping) else {}
        return type(state)(
            {load(key): load(item, own.get(key), device) for key, item in state.items()}
        )
    if isinstance(state, list) and isinstance(into, list) and len(state) == len(into):
        return [load(item, own, device) for item, own in zip(state, into, strict=True)]
    if isinstance(state, list | tuple | set):
        return type(state)(load(item, device=device) for item in state)
    return state


def _encode(value: Any, tensors: dict[str, Tensor | Deferred], where: str) -> Any:
    """Plain values stand as they are, and the rest as [kind, content...]."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return [kind, _encode(torch.from_numpy(np.array(value, order="C")), tensors, where)]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Deferred):
        tensors[key := str(len(tensors))] = value
        return ["tensor", key, torch.empty(value.shape, device="meta").stride()]
    if isinstance(value, Tensor):
        value = local(value)
        if value.layout != torch.strided:
            return ["entries", list(value.shape), _encode(dense_parts(value), tensors, where)]
        if value.is_complex():
            return ["complex", _encode(as_real(value), tensors, where)]
        key = str(len(tensors))
        tensors[key] = value
        return ["tensor", key, dense_strides(value)]
    if isinstance(value, bytes | io.BytesIO):
        kind, data = ("bytes", value) if isinstance(value, bytes) else ("file", value.getvalue())
        return [kind, _encode(np.frombuffer(data, np.uint8), tensors, where)]
    if isinstance(value, torch.dtype):
        return ["dtype", str(value).removeprefix("torch.")]
    if isinstance(value, Mapping):
        pairs = [
            [
                _encode(key, tensors, where),
                _encode(item, tensors, f"{where}[{key!r}]" if where else key),
            ]
            for key, item in value.items()
        ]
        return ["counter" if isinstance(value, Counter) else "dict", pairs]
    for kind, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return [kind, [_encode(item, tensors, where) for item in value]]
    raise UsageError(
        f"{where} holds a {type(value).__name__}, which cannot be saved without pickle. "
        "Have state_dict return tensors, numbers and text, in lists and dictionaries."
    )


def _decode(node: Any, tensors: dict[str, Stored]) -> Any:
    match node:
        case ["tensor", key, strides]:
            return Packed(tensors[key], tuple(strides))
        case ["array", tensor]:
            return _decode(tensor, tensors).load().numpy()
        case ["scalar", tensor]:
            return _decode(tensor, tensors).load().numpy()[()]
        case ["sparse", dimensions, tensor]:
            return _decode(tensor, tensors).load().to_sparse(dimensions)
        case [("bytes" | "file") as kind, array]:
            data = _decode(array, tensors).tobytes()
            return data if kind == "bytes" else io.BytesIO(data)
        case ["dtype", name] if isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        case ["entries", shape, parts]:
            indices, values = load(_decode(parts, tensors))
            return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
        case ["complex", tensor]:
            return replace(_decode(tensor, tensors), is_complex=True)
        case [("dict" | "counter") as kind, pairs]:
            items = {_decode(key, tensors): _decode(item, tensors) for key, item in pairs}
            return items if kind == "dict" else Counter(items)
        case [kind, items]:
            return _COLLECTIONS[kind](_decode(item, tensors) for item in items)
    return node
