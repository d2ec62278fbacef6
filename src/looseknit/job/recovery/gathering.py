"""A replica's state as one whole, which its first worker writes, and any replica can read.

Only one sharded tensor at a time is whole, in the first worker's host memory.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from looseknit.cluster.siblings import Siblings
from looseknit.replica.fragments import local
from looseknit.replica.shards import is_sharded, part_of
from looseknit.replica.tensor_file import Deferred

_OCCASION = "saving"


class Gathering:
    """All make the same calls. Then the first fetches what it likes, and the others serve it."""

    def __init__(self, siblings: Siblings) -> None:
        self._siblings = siblings
        self._senders: list[Callable[[], None]] = []

    def whole(self, state: Any) -> Any:
        """With each sharded tensor as the whole one."""
        if self._siblings.size == 1:
            return state
        return tree_map(lambda leaf: self._whole(leaf) if is_sharded(leaf) else leaf, state)

    def others(self, own: Mapping[str, bytes]) -> list[dict[str, Deferred]]:
        """What each of the other workers gives."""
        lengths = self._siblings.gather(_OCCASION, {key: len(data) for key, data in own.items()})
        return [
            {key: self._bytes_of(index, length, own.get(key, b"")) for key, length in each.items()}
            for index, each in enumerate(lengths)
            if index
        ]

    @contextmanager
    def serving(self) -> Iterator[bool]:
        """True on the first worker. The others enter the block only when it has left it."""
        siblings, occasion = self._siblings, f"{_OCCASION} {len(self._senders)} tensors"
        siblings.gather(occasion, None)
        while siblings.index and (number := siblings.first(_OCCASION, None)) is not None:
            self._senders[number]()
        try:
            yield not siblings.index
        finally:
            if not siblings.index:
                siblings.first(_OCCASION, None)

    def _whole(self, tensor: Tensor) -> Deferred:
        siblings, own = self._siblings, local(tensor).detach()

        def fetch() -> Tensor:
            whole = torch.empty(tensor.shape, dtype=tensor.dtype)
            for index in range(siblings.size):
                part = whole.narrow(*part_of(tensor, index))
                if part.numel():
                    part.copy_(self._receive(index, part.shape, part.dtype) if index else own)
            return whole

        return self._deferred(tensor.dtype, tensor.shape, fetch, functools.partial(self._send, own))

    def _bytes_of(self, index: int, length: int, own: bytes) -> Deferred:
        def send() -> None:
            if index == self._siblings.index:
                self._send(torch.frombuffer(bytearray(own), dtype=torch.uint8))

        shape = torch.Size([length])
        fetch = functools.partial(self._receive, index, shape, torch.uint8)
        return self._deferred(torch.uint8, shape, fetch, send)

    def _deferred(
        self,
        dtype: torch.dtype,
        shape: torch.Size,
        fetch: Callable[[], Tensor],
        send: Callable[[], None],
    ) -> Deferred:
        number = len(self._senders)
        self._senders.append(send)

        def ask() -> Tensor:
            self._siblings.first(_OCCASION, number)
            return fetch()

        return Deferred(dtype, shape, ask)

    def _send(self, tensor: Tensor) -> None:
        if tensor.numel():
            self._siblings.send_to_first(tensor.cpu().contiguous().view(torch.uint8))

    def _receive(self, index: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        self._siblings.receive((room := torch.empty(shape, dtype=dtype)).view(torch.uint8), index)
        return room
