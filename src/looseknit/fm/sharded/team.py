"""Several workers, joined by gloo. Every one of them is needed."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from looseknit.cluster.fault_settings import FaultSettings
from looseknit.cluster.group import join_group
from looseknit.cluster.limits import Limits
from looseknit.cluster.process_groups import explain, new_process_group
from looseknit.cluster.signals import Stopped
from looseknit.errors import WorkerLostError
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.team import Team

FIRST_FREE_TAG = 2
_HEADS, _TAILS = range(FIRST_FREE_TAG)
_HEAD_BYTES = 1024
"""A value that fits goes in one message with its length."""


class Transfer:
    """A message to or from each worker, on its way. A worker's own does not travel."""

    def __init__(self, parts: Sequence[Array], works: list[Any], patience: timedelta) -> None:
        self._parts, self._works, self._patience = list(parts), works, patience

    def wait(self) -> list[Array]:
        while self._works:
            self._works.pop().wait(self._patience)
        return self._parts


class ClusterTeam(Team):
    def __init__(self, group: Any, patience: float) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._group, self._patience = group, timedelta(seconds=patience)

    def send(self, tag: int, parts: Sequence[Array]) -> Transfer:
        return self._start(self._group.send, tag, parts)

    def receive(self, tag: int, rooms: Sequence[Array]) -> Transfer:
        """A room may be larger than its message."""
        return self._start(self._group.recv, tag, rooms)

    def exchange(self, parts: Sequence[Array]) -> list[Array]:
        """Gives each worker its part, and returns what each gave. Only their lengths may differ."""
        own = parts[self.rank]
        data = [np.ascontiguousarray(part).reshape(-1).view(np.uint8) for part in parts]
        heads = [np.concatenate([_as_bytes(len(part)), part[:_HEAD_BYTES]]) for part in data]
        heads = self._swap(_HEADS, heads, list(np.zeros((self.size, 8 + _HEAD_BYTES), np.uint8)))
        received = [np.empty(head[:8].view(np.int64)[0], np.uint8) for head in heads]
        for whole, head in zip(received, heads, strict=True):
            whole[:_HEAD_BYTES] = head[8 : 8 + len(whole)]
        self._swap(_TAILS, *([part[_HEAD_BYTES:] for part in side] for side in (data, received)))
        results = [whole.view(own.dtype).reshape(-1, *own.shape[1:]) for whole in received]
        results[self.rank] = own
        return results

    def gather(self, value: Any) -> list[Any]:
        text = np.frombuffer(bytearray(json.dumps(value).encode()), np.uint8)
        return [json.loads(part.tobytes()) for part in self.exchange([text] * self.size)]

    def concatenate(self, array: Array) -> Array:
        return np.concatenate(self.exchange([array] * self.size))

    def to_leader(self, rank: int, data: bytes) -> bytes:
        whole = np.frombuffer(bytearray(data), np.uint8)
        return self.exchange([whole, *[whole[:0]] * (self.size - 1)])[rank].tobytes()

    def _swap(self, tag: int, parts: Sequence[Array], rooms: Sequence[Array]) -> list[Array]:
        coming = self.receive(tag, rooms)
        self.send(tag, parts).wait()
        return coming.wait()

    def _start(self, operation: Any, tag: int, parts: Sequence[Array]) -> Transfer:
        # Each begins with its next neighbour, so that they do not all write to one at once.
        peers = ((self.rank + step) % self.size for step in range(1, self.size))
        works = [operation([torch.from_numpy(parts[p])], p, tag) for p in peers if len(parts[p])]
        return Transfer(parts, works, self._patience)


@contextmanager
def joined_team(faults: FaultSettings, advice: str) -> Iterator[ClusterTeam]:
    """Whatever a worker is waiting for fails as soon as any other is lost."""
    with join_group(torch.device("cpu"), Limits(faults.timeout, faults.patience)) as group:
        try:
            with _threads_wait_their_turn():
                process_group = new_process_group(group)
            try:
                yield ClusterTeam(process_group, group.limits.patience)
            except Stopped:
                group.barrier(None)
                raise
            group.barrier(None)  # the first to leave would cut off the others' last message
        except RuntimeError as error:
            if lost := explain(group, error):
                raise WorkerLostError(f"{lost} {advice}".strip()) from None
            raise


@contextmanager
def _threads_wait_their_turn() -> Iterator[None]:
    """Those started here. On busy cores, gloo's would preempt a sender and spin on its lock."""
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _as_bytes(number: int) -> Array:
    return np.array([number], np.int64).view(np.uint8)
