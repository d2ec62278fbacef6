"""Rows as the vectors that a model takes."""

import copy
import logging
import zlib
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from looseknit.errors import UsageError, quoted
from looseknit.job.data.batches import WholeBatches
from looseknit.tasks.table.rows import TypedRows
from looseknit.tasks.table.settings import FEWEST_ROWS, TableSpec
from looseknit.tasks.table.summary import HASHES, buckets_of
from looseknit.tasks.table.values import Words

log = logging.getLogger(__name__)

_FARTHEST = 10  # in scales: a slip of the finger must not outweigh all other columns
_UNKNOWN = -1


def input_size(spec: TableSpec) -> int:
    scalings = [spec.scalings[name] for name in spec.columns.of_kind("number", "date")]
    numbers = sum(bool(one.scale) + one.has_gaps for one in scalings)
    return numbers + sum(map(len, spec.buckets.values()))


class TableExamples(WholeBatches):
    """A vector has each scaled number and whether it is a gap, then the categories' buckets."""

    streamed = False

    def __init__(self, rows: TypedRows, spec: TableSpec, is_strict: bool) -> None:
        """If it `is_strict`, a column whose categories are all unknown is refused."""
        self.source, self.files, self._size = rows.source, rows.files, input_size(spec)
        numbers = []
        for name in spec.columns.of_kind("number", "date"):
            values, scaling = rows.numbers[name], spec.scalings[name]
            if scaling.scale:
                scaled = np.nan_to_num((values - scaling.mean) / scaling.scale)
                numbers.append(scaled.clip(-_FARTHEST, _FARTHEST).astype(np.float32))
            if scaling.has_gaps:
                numbers.append(np.isnan(values).astype(np.float32))
        none, start, places = np.zeros((len(rows.labels), 0), np.int32), len(numbers), []
        for name in spec.columns.of_kind("category"):
            known = {bucket: start + n for n, bucket in enumerate(spec.buckets[name])}
            places.append(_places(rows.categories[name], known, name, rows.source, is_strict))
            start += len(known)
        self._numbers = np.column_stack([none.astype(np.float32), *numbers])
        self._places = np.column_stack([none, *places])
        self.targets = rows.labels
        if label := spec.scalings.get(spec.columns.label):
            self.targets = ((rows.labels - label.mean) / label.scale).astype(np.float32)

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        inputs, targets = self.batch([index])
        return inputs[0], targets[0]

    def batch(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        chosen = np.asarray(indices)
        inputs = np.zeros((len(chosen), self._size + 1), np.float32)  # the last is for _UNKNOWN
        inputs[:, : self._numbers.shape[1]] = self._numbers[chosen]
        inputs[np.arange(len(chosen))[:, None], self._places[chosen]] = HASHES**-0.5
        return torch.from_numpy(inputs[:, :-1].copy()), torch.from_numpy(self.targets[chosen])

    def without_rare_categories(self) -> "TableExamples":
        """A category that fewer than `FEWEST_ROWS` of these rows have becomes unknown."""
        own = copy.copy(self)
        own._places = self._places.copy()
        for first in range(0, own._places.shape[1], HASHES):
            places = own._places[:, first : first + HASHES]
            keys = np.ravel_multi_index(tuple(places.T), (self._size + 1,) * HASHES, mode="wrap")
            _, which, counts = np.unique(keys, return_inverse=True, return_counts=True)
            places[counts[which] < FEWEST_ROWS] = _UNKNOWN
        return own

    def name(self, index: int) -> str:
        return str(index + 1)

    def checksum(self) -> int:
        arrays = (self._numbers, self._places, self.targets)
        return zlib.crc32(str([zlib.crc32(array.tobytes()) for array in arrays]).encode())


def _places(
    words: Words, known: dict[int, int], name: str, source: str, is_strict: bool
) -> NDArray[np.int32]:
    """Of each row's ones in the vector. A category that training had too seldom has none."""
    each = [[known.get(bucket, _UNKNOWN) for bucket in buckets_of(key)] for key in words.keys]
    places, is_filled = np.array(each, np.int32), np.array(list(map(bool, words.keys)))
    places[is_new := (places == _UNKNOWN).any(axis=1)] = _UNKNOWN
    common = np.flatnonzero(is_new & is_filled & (words.counts() >= FEWEST_ROWS))
    examples = " or ".join(quoted(words.names[number]) for number in common[:2])
    if is_strict and len(common) > 1 and is_new[is_filled].all():
        raise UsageError(
            f"{source}: training had none of the categories in column {quoted(name)}, such as "
            f"{examples}. Write them as training did, or give the column as --ignore."
        )
    if len(common):
        log.warning("%s: in column %s, the model does not know %s.", source, quoted(name), examples)
    return places[words.codes]
