"""The workers of one replica, which share a host and must take every decision alike."""

import functools
import json
import os
from datetime import timedelta
from pathlib import Path
from typing import IO, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from looseknit.cluster.addresses import LOOPBACK
from looseknit.cluster.limits import START_SECONDS
from looseknit.cluster.reports import briefing
from looseknit.cluster.transport.gloo import gloo_group
from looseknit.errors import UsageError

Value = TypeVar("Value")

_AT_FIRST = 120  # bytes of each value, which is all of nearly any


class Siblings:
    """All of them must make the same calls. As it stands, a worker that is a replica by itself."""

    def __init__(self, gloo: Any = None) -> None:
        self.index: int = gloo.rank() if gloo else 0
        self.size: int = gloo.size() if gloo else 1
        self._gloo = gloo

    def set_patience(self, seconds: float) -> None:
        if self._gloo:
            self._gloo.set_timeout(timedelta(seconds=seconds))

    def gather(self, occasion: str, value: Value) -> list[Value]:
        """Each one's JSON value."""
        if self.size == 1:
            return [value]
        text = json.dumps([occasion, value]).encode()
        starts = self._gather_bytes(len(text).to_bytes(8) + text[:_AT_FIRST], 8 + _AT_FIRST)
        lengths, texts = [int.from_bytes(s[:8]) for s in starts], [s[8:] for s in starts]
        if max(lengths) > _AT_FIRST:
            texts = self._gather_bytes(text, max(lengths))
        said = [json.loads(each[:length]) for each, length in zip(texts, lengths, strict=True)]
        for index, (theirs, _) in enumerate(said):
            if theirs != said[0][0]:
                raise UsageError(
                    f"The workers of a replica must make the same calls, but its first came to "
                    f"{said[0][0]} while its worker {index} came to {theirs}. For what one replica "
                    "is to do alone, ask job.replica_leads in place of job.is_leader."
                )
        return [value for _, value in said]

    def first(self, occasion: str, value: Value) -> Value:
        return self.gather(occasion, None if self.index else value)[0]  # type: ignore[return-value]

    def open_firsts(self, file: IO[bytes] | None) -> IO[bytes]:
        """The first's file, which may have no name, for each to read and to close."""
        if self.size == 1:
            assert file is not None
            return file
        path = "" if self.index or not file else f"/proc/{os.getpid()}/fd/{file.fileno()}"
        path = self.first("a saved state", path)
        own = Path(path).open("rb") if self.index else file  # noqa: SIM115
        self.gather("a saved state", None)
        assert own is not None
        return own

    def send_to_first(self, tensor: Tensor) -> None:
        self._gloo.send([tensor], 0, 0).wait()

    def receive(self, tensor: Tensor, index: int) -> None:
        self._gloo.recv([tensor], index, 0).wait()

    def _gather_bytes(self, data: bytes, length: int) -> list[bytes]:
        own = torch.frombuffer(bytearray(data.ljust(length)), dtype=torch.uint8)
        everyones = [torch.empty_like(own) for _ in range(self.size)]
        self._gloo.allgather([everyones], [own]).wait()
        return [each.numpy().tobytes() for each in everyones]


@functools.cache
def replica_store() -> tuple[dist.Store, int, int]:
    """With this worker's index in its replica, and the replica's size."""
    if not (found := briefing()) or found.replica_size == 1:
        return dist.HashStore(), 0, 1
    size = found.replica_size
    store = dist.FileStore(found.replica_store, size)
    store.set_timeout(timedelta(seconds=START_SECONDS))
    return store, int(os.environ["RANK"]) % size, size


@functools.cache
def find_siblings() -> Siblings:
    """Waits for them."""
    store, index, size = replica_store()
    if size == 1:
        return Siblings()
    if not Path("/proc/self/fd").is_dir():
        raise UsageError("Replicas of several workers need Linux. Leave --replica-size out.")
    own = dist.PrefixStore("siblings", store)
    return Siblings(gloo_group(own, index, size, LOOPBACK, START_SECONDS, threads=1))
