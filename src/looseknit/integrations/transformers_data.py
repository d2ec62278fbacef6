"""A worker's share of what a Transformers trainer would read alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils.data import Sampler

from looseknit.job.data.batches import hash_of


class SamplerShare(Sampler[int]):
    """Workers with one seed draw the same order, and each takes as many of it."""

    def __init__(self, whole: Any, share: int, shares: int, seed: int) -> None:
        self._whole, self._share, self._shares, self._seed = whole, share, shares, seed
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return math.ceil(len(self._whole) / self._shares)

    def __iter__(self) -> Iterator[int]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(hash_of(self._seed, self._epoch))
            order = list(self._whole)
        return (order[(self._share + n * self._shares) % len(order)] for n in range(len(self)))


@dataclass
class StreamShare:
    """Every worker reads the whole stream, and keeps one batch of every so many."""

    whole: Any
    rank: int
    ranks: list[int]
    """Of the workers that share it. They may change between two batches."""
    position: int = 0
    """The batches that all of them have taken in this pass."""

    @property
    def dataset(self) -> Any:
        return self.whole.dataset

    def set_epoch(self, epoch: int) -> None:
        self.whole.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.whole) // len(self.ranks)

    def __iter__(self) -> Iterator[Any]:
        batches = islice(self.whole, self.position, None)
        while len(step := list(islice(batches, len(self.ranks)))) == len(self.ranks):
            self.position += len(step)
            has_share = self.rank in self.ranks
            yield step[self.ranks.index(self.rank) if has_share else self.rank % len(step)]
