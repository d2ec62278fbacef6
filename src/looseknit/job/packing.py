"""Nested state as one safetensors file: the tensors, and a JSON tree that points to them."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from looseknit.errors import UsageError
from looseknit.strategies.weights import dense_strides

_TREE = "tree"
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


def pack(state: Any) -> bytes:
    tensors: dict[str, Tensor] = {}
    tree = json.dumps(_encode(state, tensors, "")).encode()
    tensors[_TREE] = torch.frombuffer(bytearray(tree), dtype=torch.uint8)
    return safetensors.torch.save(tensors)


def unpack(data: bytes) -> Any:
    """Tensors come back on the CPU, with the strides that they had."""
    tensors = safetensors.torch.load(data)
    return _decode(json.loads(tensors[_TREE].numpy().tobytes()), tensors)


def _encode(value: Any, tensors: dict[str, Tensor], where: str) -> Any:
    """Plain values stand as they are, and the rest as [kind, content...]."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return [kind, _encode(torch.from_numpy(np.array(value, order="C")), tensors, where)]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        if value.is_sparse:
            return ["sparse", value.sparse_dim(), _encode(value.to_dense(), tensors, where)]
        if value.is_complex():
            return ["complex", _encode(torch.view_as_real(value.resolve_conj()), tensors, where)]
        key = str(len(tensors))
        tensors[key] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return ["tensor", key, dense_strides(value)]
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


def _decode(node: Any, tensors: dict[str, Tensor]) -> Any:
    match node:
        case ["tensor", key, strides]:
            tensor = tensors.pop(key)
            return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)
        case ["array", tensor]:
            return _decode(tensor, tensors).numpy()
        case ["scalar", tensor]:
            return _decode(tensor, tensors).numpy()[()]
        case ["sparse", dimensions, tensor]:
            return _decode(tensor, tensors).to_sparse(dimensions)
        case ["complex", tensor]:
            return torch.view_as_complex(_decode(tensor, tensors))
        case [("dict" | "counter") as kind, pairs]:
            items = {_decode(key, tensors): _decode(item, tensors) for key, item in pairs}
            return items if kind == "dict" else Counter(items)
        case [kind, items]:
            return _COLLECTIONS[kind](_decode(item, tensors) for item in items)
    return node
