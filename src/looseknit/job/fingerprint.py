"""Telling whether two workers, or two starts of a run, were given the same dataset.

Whole numbers and texts must be equal. Pixels and floats need only be close, since another
processor or library decodes and rounds them a little otherwise.
"""

import dataclasses
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, Subset, TensorDataset

from looseknit.job.batches import IndexedBatches

Fingerprint = dict[str, Any]
"""Texts, which must be equal, and pairs of floats, which must be close."""

_SAMPLED = 32
_MOST_NUMBERS = 1 << 20  # of one tensor
_DEEPEST, _WIDEST = 4, 16
_TOLERANCE = 0.02
_PROCESS_OPTIONS = ("worker_init_fn", "multiprocessing_context", "timeout")


def fingerprint(dataset: Any, options: Mapping[str, Any]) -> Fingerprint:
    """`options` are its `DataLoader`'s. A stream is not read, since that may use it up."""
    found: Fingerprint = {"the length": str(len(dataset)) if isinstance(dataset, Sized) else "none"}
    whole, indices = dataset, list[Any]()
    while isinstance(whole, Subset):
        indices.append(np.asarray(whole.indices, np.int64))
        whole = whole.dataset
    found["the split"] = _checksum(indices) if indices else "none"
    if type(whole) in (TensorDataset, Tensor, np.ndarray):
        columns = whole.tensors if isinstance(whole, TensorDataset) else [whole]
        return found | _summary([tuple(map(_spread_rows, columns))])
    if isinstance(dataset, IterableDataset) or not len(dataset):
        return found
    # In a process if the user's loader has any: a file that this one opened would be theirs too.
    apart = {name: options[name] for name in _PROCESS_OPTIONS if name in options}
    apart = apart | {"num_workers": 1} if options.get("num_workers") else {}
    rows = np.unique(np.linspace(0, len(dataset) - 1, _SAMPLED).astype(np.int64)).tolist()
    batches = IndexedBatches(Subset(dataset, rows), collate_fn=_summary, **apart)
    try:
        (_, first), (_, again) = batches.read(0, [(0, list(range(len(rows))))] * 2)
    except Exception:  # training will come upon it, at its own time
        return found
    # What differs from one reading to the next is random, and says nothing of the data.
    return found | {name: value for name, value in first.items() if again.get(name) == value}


def mismatches(ours: Fingerprint, theirs: Fingerprint) -> list[str]:
    """In words, and only of what both know."""
    words = []
    for name, own, other in ((name, ours[name], theirs[name]) for name in ours if name in theirs):
        if isinstance(own, str) or isinstance(other, str):
            shown = f" ({own} and {other})" * (not name.startswith(("the examples", "the split")))
            words += [name + shown] * (own != other)
        elif math.dist(own, other) > _TOLERANCE * own[0]:
            words.append(name)
    return words


def _spread_rows(rows: Any) -> Any:
    return rows if getattr(rows, "is_sparse", False) else rows[:: 1 + _count(rows) // _MOST_NUMBERS]


def _count(array: Any) -> int:
    return math.prod(array.shape)


def _summary(examples: list[Any]) -> Fingerprint:
    fields = defaultdict(list)
    for example in examples:
        for name, array in _fields(example, "the examples", _DEEPEST):
            fields[name].append(array.reshape(-1)[:: 1 + _count(array) * 8 // _MOST_NUMBERS])
    exact = {name for name, arrays in fields.items() if all(a.dtype == np.int64 for a in arrays)}
    return {name: (_checksum if name in exact else _moments)(a) for name, a in fields.items()}


def _fields(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(value):
        value = getattr(value, "__dict__", None)
    if isinstance(value, str):  # of a path, only the file's name is the same on every host
        value = zlib.crc32(value.rpartition("/")[2].encode(errors="replace"))
    if isinstance(value, list) and all(isinstance(item, int | float) for item in value):
        value = np.array(value)
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_complex():
        value = value.detach().cpu()
        value = (value.double() if value.is_floating_point() else value).numpy()
    if isinstance(value, int | float) or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        if array.dtype.kind == "f" or array.dtype in (np.uint8, np.uint16):
            yield name, array
        elif array.dtype.kind in "biu":
            yield name, array.astype(np.int64)
    elif depth and isinstance(value, Mapping | tuple | list):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for _, (key, item) in zip(range(_WIDEST), items, strict=False):
            yield from _fields(item, f"{name}[{key!r}]", depth - 1)


def _checksum(arrays: list[Any]) -> str:
    return f"{zlib.crc32(np.concatenate(arrays).data):08x}"


def _moments(arrays: list[Any]) -> list[float]:
    """The numbers' size, and a projection of that size which changes with their order."""
    numbers = np.nan_to_num(np.concatenate(arrays, dtype=np.float64), posinf=0, neginf=0)
    numbers /= math.sqrt(max(len(numbers), 1))
    signs = np.random.RandomState(0).standard_normal(len(numbers))  # NumPy keeps this stream fixed
    return [float(np.linalg.norm(numbers)), float(numbers @ signs)]
