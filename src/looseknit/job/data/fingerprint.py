"""Telling whether two workers, or two starts of a run, were given the same dataset.

Whole numbers and texts must be equal. Pixels and floats need only be close, since another
processor or library decodes and rounds them a little otherwise.
"""

import contextlib
import itertools
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, Subset, TensorDataset

from looseknit.job.data.batches import IndexedBatches

Fingerprint = dict[str, Any]
"""Texts, which must be equal, and lists of floats, which must be close."""

_SAMPLED = 32
_MOST_NUMBERS = 1 << 20  # of one tensor
_DEEPEST, _WIDEST = 4, 16
_TOLERANCE = 0.05
_PATH = re.compile(r".*/([^/]+\.\w{1,5})")
_PROCESS_OPTIONS = ("worker_init_fn", "multiprocessing_context", "timeout")


def fingerprint(dataset: Any, options: Mapping[str, Any]) -> Fingerprint:
    """`options` are its `DataLoader`'s. A stream is not read, since that may use it up."""
    found: Fingerprint = {"the length": str(len(dataset)) if isinstance(dataset, Sized) else "none"}
    whole, indices = dataset, list[Any]()
    # A dataset may hold anything. If it has a fault, training will come upon that in its own time.
    with contextlib.suppress(Exception):
        while isinstance(whole, Subset):
            indices.append(np.asarray(whole.indices))
            whole = whole.dataset
        found["the split"] = _checksum(indices) if indices else "none"
        if type(whole) in (TensorDataset, Tensor, np.ndarray):
            return found | _of_tensors(whole.tensors if type(whole) is TensorDataset else [whole])
        if not isinstance(dataset, IterableDataset):
            return found | _of_a_sample(dataset, options)
    return found


def of_beginning(examples: list[Any]) -> Fingerprint:
    """A stream's first examples, as they are read for training."""
    found: Fingerprint = {"the examples at hand": str(len(examples))}
    with contextlib.suppress(Exception):
        found |= _of_examples(examples)
    return found


def mismatches(ours: Fingerprint, theirs: Fingerprint) -> list[str]:
    """In words, and only of what both know."""
    words = []
    for name, own, other in ((name, ours[name], theirs[name]) for name in ours if name in theirs):
        if isinstance(own, str) or isinstance(other, str):
            shown = f" ({own} and {other})" * (not name.startswith(("the examples", "the split")))
            words += [name + shown] * (own != other)
        elif math.dist(own, other) > _TOLERANCE:
            words.append(name)
    return words


def _of_tensors(tensors: Sequence[Any]) -> Fingerprint:
    spread = tuple(rows[:: 1 + math.prod(rows.shape) // _MOST_NUMBERS] for rows in tensors)
    return {name: _summary(table) for name, table in _fields(spread, "the examples", _DEEPEST)}


def _of_a_sample(dataset: Any, options: Mapping[str, Any]) -> Fingerprint:
    # In a process if the user's loader has any: a file that this one opened would be theirs too.
    apart = {name: options[name] for name in _PROCESS_OPTIONS if name in options}
    apart = apart | {"num_workers": 1} if options.get("num_workers") else {}
    rows = np.unique(np.linspace(0, len(dataset) - 1, _SAMPLED).astype(np.int64)).tolist()
    batches = IndexedBatches(Subset(dataset, rows), collate_fn=_of_examples, **apart)
    (_, first), (_, again) = batches.read(0, [(0, list(range(len(rows))))] * 2)
    # What differs from one reading to the next is random, and says nothing of the data.
    return {name: value for name, value in first.items() if again.get(name) == value}


def _of_examples(examples: list[Any]) -> Fingerprint:
    fields = defaultdict(list)
    for example in examples:
        for name, array in _fields(example, "the examples", _DEEPEST):
            stride = 1 + array.size * _SAMPLED // _MOST_NUMBERS
            fields[name].append(
                array if stride == 1 and array.ndim < 2 else array.ravel()[::stride, None]
            )
    return {name: _summary(_as_table(arrays)) for name, arrays in fields.items()}


def _as_table(arrays: list[Any]) -> Any:
    if len({array.shape for array in arrays}) == 1:
        return np.stack(arrays)
    return np.concatenate([array.ravel() for array in arrays])


def _fields(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, str):  # of a path, only the file's name is the same on every host
        value = (path[1] if (path := _PATH.fullmatch(value)) else value).encode(errors="replace")
    if isinstance(value, bytes):
        value = zlib.crc32(value)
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
        elif array.dtype.kind in "SU":
            yield name, np.array(zlib.crc32(array.tobytes()))
    elif depth:
        for key, item in itertools.islice(_parts(value), _WIDEST):
            yield from _fields(item, f"{name}[{key!r}]", depth - 1)


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple | list):
        return enumerate(value)
    return ((key, item) for key, item in getattr(value, "__dict__", {}).items() if key[0] != "_")


def _checksum(arrays: list[Any]) -> str:
    return f"{zlib.crc32(b''.join(array.tobytes() for array in arrays)):08x}"


def _summary(table: Any) -> str | list[float]:
    """A row an example. Each column of a table has a scale of its own, and all pixels share one."""
    if table.dtype == np.int64 or not table.size:
        return _checksum([table])
    numbers = np.nan_to_num(table.astype(np.float64), posinf=0, neginf=0)
    numbers = numbers if numbers.ndim == 2 else numbers.reshape(-1, 1)
    mean = numbers.mean(0)
    scale = np.maximum(numbers.std(0), 1e-3 * abs(mean) + 1e-12)
    aspects = (numbers - mean) / scale, np.arcsinh(mean / scale), np.log(scale)
    random = np.random.RandomState(0)  # NumPy keeps this stream fixed
    return [
        round(float(aspect.ravel() @ random.standard_normal(aspect.size)) / aspect.size**0.5, 4)
        for aspect in aspects * 2
    ]
