"""A worker's share of a dataset, read through torch's DataLoader."""

import hashlib
import random
import zlib
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    default_collate,
    get_worker_info,
)

from looseknit.errors import LooseknitError, UsageError
from looseknit.job.position import Position
from looseknit.job.shares import Share

Collate = Callable[[list[Any]], Any]


class Loader:
    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        worker: tuple[int, int],
        position: Position,
        shuffle: bool | None,
        seed: int,
        *,
        collate_fn: Collate | None = None,
        drop_last: bool = False,
        **options: Any,
    ) -> None:
        if refused := {"sampler", "batch_sampler", "generator"} & set(options):
            raise UsageError(f"job.loader chooses the order itself, and takes no {refused.pop()}.")
        self.dataset, self.batch_size, self._position = dataset, batch_size, position
        self._share = Share(*worker, batch_size, drop_last)
        self._passes, self._last_length = 0, 0
        self._reading = _Reading(dataset, self._share, collate_fn or default_collate, seed)
        batches: Dataset[Any]
        if isinstance(dataset, IterableDataset):
            if shuffle or options.get("persistent_workers"):
                raise UsageError("An IterableDataset takes neither shuffle nor persistent_workers.")
            batches = _StreamedBatches(self._reading)
        else:
            batches = _IndexedBatches(self._reading)
            options["sampler"] = _Order(self._reading, shuffle is not False)
        self._loader = DataLoader(
            batches, batch_size=None, collate_fn=_as_is, generator=torch.Generator(), **options
        )

    def fingerprint(self) -> str:
        """Equal on workers that deal the same examples in the same order, as far as is cheap."""
        dataset, crc = self.dataset, 0
        while isinstance(dataset, Subset):
            crc, dataset = zlib.crc32(np.array(dataset.indices).data, crc), dataset.dataset
        length = len(self.dataset) if isinstance(self.dataset, Sized) else "streamed"
        return f"{length} examples, seed {self._reading.seed}, subset {crc:08x}"

    def __len__(self) -> int:
        return self._share.count(len(self.dataset))

    def __iter__(self) -> Iterator[Any]:
        epoch = self._position.epoch
        self._reading.epoch = self._passes if epoch is None else epoch
        self._passes += 1
        # A stream of unknown length is taken to be as long as it was last time.
        length = len(self) if isinstance(self.dataset, Sized) else self._last_length
        return self._position.follow(self._batches(), length)

    def _batches(self) -> Iterator[Any]:
        count = 0
        for batch in self._loader:
            if isinstance(batch, LooseknitError):
                raise batch
            count += 1
            yield batch
        self._last_length = count


@dataclass
class _Reading:
    dataset: Any
    share: Share
    collate: Collate
    seed: int
    epoch: int = 0


@dataclass
class _Order:
    reading: _Reading
    shuffle: bool

    def __iter__(self) -> Iterator[tuple[int, list[int]]]:
        epoch, count = self.reading.epoch, len(self.reading.dataset)
        generator = np.random.default_rng(_hash(self.reading.seed, epoch))
        order = generator.permutation(count) if self.shuffle else np.arange(count)
        # The epoch travels with the indices, because loader processes may outlive it.
        return ((epoch, batch) for batch in self.reading.share.batches(map(int, order)))


@dataclass
class _IndexedBatches(Dataset[Any]):
    reading: _Reading

    def __getitem__(self, key: tuple[int, list[int]]) -> Any:
        epoch, indices = key
        examples = []
        try:
            with _own_random_states():
                for index in indices:
                    _seed_all(self.reading.seed, epoch, index)
                    examples.append(self.reading.dataset[index])
                return self.reading.collate(examples)
        except LooseknitError as error:
            return error  # raised in a loader process, it would gain a traceback in its message


@dataclass
class _StreamedBatches(IterableDataset[Any]):
    """Every worker reads the whole stream with the same random numbers, and keeps its share."""

    reading: _Reading

    def __iter__(self) -> Iterator[Any]:
        batches = self.reading.share.batches(self._examples())
        while True:
            with _own_random_states():
                examples = next(batches, None)
                if examples is None:
                    return
                batch = self.reading.collate(examples)
            yield batch

    def _examples(self) -> Iterator[Any]:
        process = get_worker_info()
        key = (self.reading.seed, self.reading.epoch, process.id if process else 0)
        _seed_all(*key, 0)
        for index, example in enumerate(self.reading.dataset, start=1):
            yield example
            _seed_all(*key, index)


def _as_is(batch: Any) -> Any:
    return batch


def _hash(*numbers: int) -> int:
    return int.from_bytes(hashlib.blake2s(str(numbers).encode(), digest_size=4).digest(), "little")


def _seed_all(*numbers: int) -> None:
    seed = _hash(*numbers)
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def _own_random_states() -> Iterator[None]:
    """Seeding for the data must not touch the numbers that dropout will draw."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
