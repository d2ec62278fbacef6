"""Reading batches through torch's DataLoader, with random numbers that any worker would draw."""

import hashlib
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info

from looseknit.errors import LooseknitError, UsageError
from looseknit.job.data.random_states import random_states, set_random_states
from looseknit.job.data.sharding import Share
from looseknit.job.data.steps import Steps

Collate = Callable[[list[Any]], Any]
Batch = tuple[int, Any]
"""With the number of examples that come before its step."""

_DESCRIBED = 32


class WholeBatches:
    """A dataset that draws no random numbers, and makes a batch faster than its examples."""

    def batch(self, indices: Sequence[int]) -> Any:
        raise NotImplementedError


class IndexedBatches:
    def __init__(
        self, dataset: Any, seed: int = 0, collate_fn: Collate | None = None, **options: Any
    ) -> None:
        self._keys = _Keys()
        reading = _Indexed(dataset, collate_fn or default_collate, seed)
        self._loader = _data_loader(reading, sampler=self._keys, **options)

    def read(self, epoch: int, batches: Iterable[tuple[int, list[int]]]) -> Iterator[Batch]:
        # The epoch travels with the indices, because loader processes may outlive it.
        self._keys.keys = ((epoch, done, indices) for done, indices in batches)
        for done, batch in self._loader:
            if isinstance(batch, LooseknitError):
                raise batch
            yield done, batch


class StreamedBatches:
    def __init__(
        self,
        dataset: Any,
        seed: int,
        describe: Collate,
        on_beginning: Callable[[Any], None],
        collate_fn: Collate | None = None,
        **options: Any,
    ) -> None:
        """`on_beginning` is given what `describe` makes of a pass's first examples."""
        self._on_beginning = on_beginning
        if options.get("persistent_workers"):
            raise UsageError("An IterableDataset takes no persistent_workers.")
        self._reading = _Streamed(dataset, collate_fn or default_collate, describe, seed)
        self._loader = _data_loader(self._reading, **options)

    def read(self, epoch: int, steps: Steps, share: Share, start: int) -> Iterator[Batch]:
        """A stream cannot seek, so what comes before `start` is read and dropped."""
        self._reading.epoch, self._reading.steps, self._reading.share = epoch, steps, share
        last = None
        for count, (beginning, batch) in enumerate(self._loader):
            if not count:
                self._on_beginning(beginning)
            last = (count * steps.size, batch)
            if (count + 1) * steps.size > start:
                yield last
                last = None
        if last:  # no epoch is left empty
            yield last


def hash_of(*numbers: int) -> int:
    return int.from_bytes(hashlib.blake2s(str(numbers).encode(), digest_size=4).digest(), "little")


def _data_loader(batches: Dataset[Any], **options: Any) -> DataLoader[Any]:
    # Its own generator, or each pass would draw a number from the user's.
    generator = torch.Generator()
    return DataLoader(batches, batch_size=None, collate_fn=_as_is, generator=generator, **options)


class _Keys:
    keys: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.keys


@dataclass
class _Indexed(Dataset[Any]):
    dataset: Any
    collate: Collate
    seed: int

    def __getitem__(self, key: tuple[int, int, list[int]]) -> Batch:
        epoch, done, indices = key
        if isinstance(self.dataset, WholeBatches):
            return done, self.dataset.batch(indices)
        examples = []
        try:
            with _own_random_states():
                for index in indices:
                    _seed_all(self.seed, epoch, index)
                    examples.append(self.dataset[index])
                return done, self.collate(examples)
        except LooseknitError as error:
            return done, error  # raised in a loader process, it would gain a traceback


@dataclass
class _Streamed(IterableDataset[Any]):
    """Every worker reads the whole stream with the same random numbers, and keeps its share."""

    dataset: Any
    collate: Collate
    describe: Collate
    seed: int
    epoch: int = 0
    steps: Steps = field(default_factory=lambda: Steps(1, 1))
    share: Share = field(default_factory=lambda: Share(0, 1))

    def __iter__(self) -> Iterator[Any]:
        share = self.share
        steps = (step for step in self.steps.of(self._examples()) if share.of(step, share.seat))
        for count in itertools.count():
            with _own_random_states():
                if (step := next(steps, None)) is None:
                    return
                beginning = None if count else self.describe(step[:_DESCRIBED])
                batch = self.collate(share.of(step, share.seat))
            yield beginning, batch

    def _examples(self) -> Iterator[Any]:
        process = get_worker_info()
        key = (self.seed, self.epoch, process.id if process else 0)
        _seed_all(*key, 0)
        for index, example in enumerate(self.dataset, start=1):
            yield example
            _seed_all(*key, index)


def _as_is(batch: Any) -> Any:
    return batch


def _seed_all(*numbers: int) -> None:
    seed = hash_of(*numbers)
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def _own_random_states() -> Iterator[None]:
    """Seeding for the data must not touch the numbers that dropout will draw."""
    states = random_states()
    try:
        yield
    finally:
        set_random_states(states)
