"""A worker's share of a dataset."""

import bisect
from collections.abc import Iterator, Sized
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch.utils.data import IterableDataset

from looseknit.errors import UsageError
from looseknit.job.data.batches import Batch, IndexedBatches, StreamedBatches, hash_of
from looseknit.job.data.fingerprint import Fingerprint, fingerprint, of_beginning
from looseknit.job.data.sharding import Share
from looseknit.job.data.steps import Steps

DEALING = ("batch_size", "the seed", "shuffle")


class Pass(NamedTuple):
    """What a worker is to read, once through a dataset."""

    epoch: int
    share: Share
    done: int = 0
    """Steps that end before this example are left out."""
    tickets: Iterator[int] | None = None
    """If given, workers claim batches as they go, after one each to begin with."""


class Guide(Protocol):
    def share(self) -> Share:
        """As it would be for a pass that began now."""

    def lead(self, loader: "Loader") -> Iterator[Any]:
        """Plan a pass, and deliver its batches."""

    def compare_stream(self, loader: "Loader", beginning: Fingerprint) -> None:
        """With the other workers'."""


class Loader:
    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        guide: Guide,
        *,
        shuffle: bool | None = None,
        seed: int = 0,
        balance: bool = False,
        drop_last: bool = False,
        **options: Any,
    ) -> None:
        if refused := {"sampler", "batch_sampler", "generator"} & set(options):
            raise UsageError(f"job.loader chooses the order itself, and takes no {refused.pop()}.")
        self.is_stream = streamed = isinstance(dataset, IterableDataset)
        if streamed and (shuffle or balance):
            raise UsageError("An IterableDataset takes neither shuffle nor balance.")
        self.dataset, self.batch_size, self.balance = dataset, batch_size, balance
        self.passes = self.number = 0
        self.examples = len(dataset) if isinstance(dataset, Sized) else 0
        """A stream of unknown length is taken to be as long as it was last time."""
        self._guide, self._seed, self._drop_last = guide, seed, drop_last
        self._shuffle, self._options = shuffle is not False, options
        self._batches = (
            StreamedBatches(
                dataset, seed, of_beginning, partial(guide.compare_stream, self), **options
            )
            if streamed
            else IndexedBatches(dataset, seed, **options)
        )

    def __len__(self) -> int:
        share = self._guide.share()
        return self._batches_of(
            share.seat if share.stand_in is None else share.stand_in, share.seats
        )

    def distinct_batches(self) -> int:
        """Any more repeat a sibling's."""
        return self._batches_of(*self._guide.share()[:2])

    def __iter__(self) -> Iterator[Any]:
        return self._guide.lead(self)

    def fingerprint(self) -> Fingerprint:
        """It matches on workers that deal the same examples in the same order."""
        dealing = zip(DEALING, map(str, (self.batch_size, self._seed, self._shuffle)), strict=True)
        return fingerprint(self.dataset, self._options) | dict(dealing)

    def read(self, plan: Pass) -> Iterator[Batch]:
        self.passes += 1
        steps, reached = self._steps(plan.share.seats), 0
        if isinstance(self._batches, IndexedBatches):
            self.examples = len(self.dataset)
            yield from self._batches.read(plan.epoch, self._indices(plan, steps))
            return
        for done, batch in self._batches.read(plan.epoch, steps, plan.share, plan.done):
            reached = done + steps.size
            yield done, batch
        self.examples = len(self.dataset) if isinstance(self.dataset, Sized) else reached

    def _batches_of(self, seat: int, seats: int) -> int:
        bounds = self._steps(seats).bounds(0, len(self.dataset))
        return sum(end - start > seat for start, end in pairwise(bounds))

    def _steps(self, seats: int) -> Steps:
        return Steps(seats, self.batch_size, self._drop_last)

    def _indices(self, plan: Pass, steps: Steps) -> Iterator[tuple[int, list[int]]]:
        seat, seats, start, _ = plan.share
        generator, count = np.random.default_rng(hash_of(self._seed, plan.epoch)), self.examples
        order = generator.permutation(count) if self._shuffle else np.arange(count)
        bounds = steps.bounds(start, count)
        first = max(min(bisect.bisect(bounds, plan.done), len(bounds) - 1) - 1, 0)

        def places() -> Iterator[tuple[int, int]]:
            if plan.tickets is None:
                yield from ((step, seat) for step in range(first, len(bounds)))
            else:
                yield first, seat
                yield from (divmod(seats + ticket, seats) for ticket in plan.tickets)

        for step, place in places():
            if step + 1 >= len(bounds):
                return
            if batch := plan.share.of(order[bounds[step] : bounds[step + 1]].tolist(), place):
                yield bounds[step], batch
