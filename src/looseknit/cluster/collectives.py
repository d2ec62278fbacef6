"""Sums, means and broadcasts over the members, which start again among the survivors.

Every member calls each at once, straight after a barrier. They run round a ring of links, so a
broken connection only delays them.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from looseknit.cluster.group import Group
from looseknit.cluster.transport.message import Message

Read = Callable[[slice], Tensor]
"""Gives a span of a vector, in a tensor that may be overwritten."""
Write = Callable[[slice, Tensor], None]

_AT_ONCE = 2
"""Tensors on the ring, so that a link carries one while the other is added."""
_LEAST_PIECE = 1 << 14  # bytes


def all_sum(group: Group, contribute: Callable[[], list[Tensor]]) -> list[Tensor]:
    """Add up the members' vectors in place.

    If a member is lost on the way, the survivors call `contribute` again and start over.
    """
    while True:
        vectors = contribute()
        if _least(group, len(list(_summed(group, vectors)))) == len(vectors):
            return vectors


def all_mean(
    group: Group, fragments: Sequence[slice], read: Read, write: Write, w: float = 1.0
) -> None:
    """Write sum(x) / sum(w) of the members' (x, w), each fragment once and in order.

    `write` may overwrite x. So that it never has to be undone, it is given a fragment only when
    every member is known to have that sum, as they must if a sum `_AT_ONCE` places later is done.
    After a loss, the survivors keep the means that they all have, and average the other fragments
    among themselves.
    """
    written = 0
    while written < len(fragments):
        held: deque[Tensor] = deque()
        for total in _summed(group, [torch.tensor([w], dtype=torch.float64)]):
            for summed in _summed(group, map(read, fragments[written:])):
                held.append(summed.div_(float(total)))
                if len(held) > _AT_ONCE:
                    write(fragments[written], held.popleft())
                    written += 1
        common = _least(group, written + len(held))
        for fragment in fragments[written:common]:
            write(fragment, held.popleft())
        written = common


def broadcast(group: Group, fragments: Sequence[slice], read: Read, write: Write) -> None:
    """Write the first member's vector. After a loss, start over from whoever is then first.

    It is a sum, in which no link carries it more than twice.
    """

    def own_part(fragment: slice) -> Tensor:
        is_first = group.members[0] == group.id
        return read(fragment) if is_first else read(fragment).fill_(-0.0)  # changes no bit

    while True:
        written = 0
        for values in _summed(group, map(own_part, fragments)):
            write(fragments[written], values)
            written += 1
        if _least(group, written) == len(fragments):
            return


def _least(group: Group, reached: int) -> int:
    """End an attempt. Returns how far all who are left came."""
    return reached if len(group.members) == 1 else min(group.barrier(reached).values())


def _summed(group: Group, vectors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Each vector when it holds the sum. If a member is lost, it ends early."""
    if len(group.members) == 1:
        yield from vectors
        return
    ring, rest = _Ring(group), iter(vectors)
    while (batch := list(itertools.islice(rest, _AT_ONCE))) and ring.add_up(batch):
        yield from batch


class _Ring:
    """Piece p of a vector starts at seat p, goes round once to be summed, and once to be copied."""

    def __init__(self, group: Group) -> None:
        self._group, self._members = group, group.members
        self._seat, self._seats = group.members.index(group.id), len(group.members)
        # A failed attempt leaves messages behind, and the next has other members.
        name = f"ring {group.agreed.views[-1].version}"
        self._left = group.link(self._members[self._seat - 1], name)
        self._right = group.link(self._members[(self._seat + 1) % self._seats], name)

    def add_up(self, vectors: Sequence[Tensor]) -> bool:
        # A message's body is not aligned for pairs of doubles.
        vectors = [v.view(v.real.dtype) if v.is_complex() else v for v in vectors]
        counts = (min(math.ceil(v.nbytes / _LEAST_PIECE), self._seats) for v in vectors)
        split = [v.tensor_split(count) for v, count in zip(vectors, counts, strict=True) if count]
        for pieces in split:
            if self._seat < len(pieces):
                self._right.send(Message.of_vector(pieces[self._seat]))
        for hop in range(1, 2 * self._seats - 1):
            index, is_last = (self._seat - hop) % self._seats, hop == 2 * self._seats - 2
            for piece in (pieces[index] for pieces in split if index < len(pieces)):
                if (message := self._receive()) is None:
                    return False
                carried = message.vector(piece.dtype)
                if hop < self._seats:
                    carried.add_(piece.cpu())
                if hop >= self._seats - 1:
                    piece.copy_(carried)
                if not is_last:
                    self._right.send(message)
        return True

    def _receive(self) -> Message | None:
        if not self._left.has_mail():
            self._group.await_mail(self._left, also=self._is_broken)
        if (message := self._left.poll()) is None:
            self._left.close()
        return message

    def _is_broken(self) -> bool:
        return not self._group.membership.lost.keys().isdisjoint(self._members)
