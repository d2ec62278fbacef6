"""The two ends of a request for features: who asks, and the owner who is asked."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from looseknit.fm.kernels.batches import keep_distinct, new_buckets
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.messages import write_requests


class Asking(NamedTuple):
    requests: list[Array]
    """One for each owner."""
    places: list[Array]
    """For each owner, the positions of its features among those that were asked for."""


class Asked(NamedTuple):
    slots: Array
    """Of the features that any worker asked this one for, once each."""
    places: list[Array]
    """For each worker, the positions of its features in `slots`."""


def ask(ids: Array, workers: int) -> Asking:
    """For distinct ids."""
    requests, places = (np.empty(len(ids), kind) for kind in (np.uint64, np.uint32))
    ends = np.empty(workers, np.int64)
    write_requests(ids, np.empty(len(ids), np.uint32), ends, requests, places)
    spans = list(itertools.pairwise([0, *ends.tolist()]))
    return Asking([requests[a:b] for a, b in spans], [places[a:b] for a, b in spans])


def united(requests: Sequence[Array]) -> Asked:
    """For the slots that each worker asks for."""
    union, places = distinct(np.concatenate(requests))
    ends = itertools.accumulate(map(len, requests), initial=0)
    return Asked(union.astype(np.uint32), [places[a:b] for a, b in itertools.pairwise(ends)])


def distinct(ids: Array) -> tuple[Array, Array]:
    """In the order that they first come, and each id's position among them."""
    union, places = ids.astype(np.uint64), np.empty(len(ids), np.uint32)
    return union[: keep_distinct(union, new_buckets(len(ids)), places)], places
