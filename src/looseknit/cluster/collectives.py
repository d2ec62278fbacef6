"""Sums, means and broadcasts over the members, which start again among the survivors.

Every member calls each at once, straight after a barrier. They run round a ring of links, so a
broken connection only delays them. Weights are summed among counterparts, in a ring for each place
in a replica, and the rings share their barriers.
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
        missing = len(vectors) - len(list(_summed(group, group.members, vectors)))
        if len(group.members) == 1 or not any(group.barrier(missing).values()):
            return vectors


def all_mean(
    group: Group, fragments: Sequence[slice], read: Read, write: Write, w: float = 1.0
) -> None:
    """Write sum(x) / sum(w) of the counterparts' (x, w), each fragment once and in order.

    `write` may overwrite x. So that it never has to be undone, it is given a fragment only when
    every member is known to have that sum, as they must if a sum `_AT_ONCE` places later is done.
    After a loss, the survivors keep the means that they all have, and average the other fragments
    among themselves.
    """
    written, is_over = 0, False
    while not is_over:
        held: deque[Tensor] = deque()
        for total in _summed(group, group.counterparts, [torch.tensor([w], dtype=torch.float64)]):
            for summed in _summed(group, group.counterparts, map(read, fragments[written:])):
                held.append(summed.div_(float(total)))
                if len(held) > _AT_ONCE:
                    write(fragments[written], held.popleft())
                    written += 1
        missing, is_over = _end_attempt(group, len(fragments) - written - len(held))
        for fragment in fragments[written : len(fragments) - missing]:
            write(fragment, held.popleft())
        written = len(fragments) - missing


def broadcast(group: Group, fragments: Sequence[slice], read: Read, write: Write) -> None:
    """Write the first counterpart's vector. After a loss, start over from whoever is then first.

    It is a sum, in which no link carries it more than twice.
    """

    def own_part(fragment: slice) -> Tensor:
        is_first = group.counterparts[0] == group.id
        return read(fragment) if is_first else read(fragment).fill_(-0.0)  # changes no bit

    while True:
        written = 0
        for values in _summed(group, group.counterparts, map(own_part, fragments)):
            write(fragments[written], values)
            written += 1
        if _end_attempt(group, len(fragments) - written)[1]:
            return


def _end_attempt(group: Group, missing: int) -> tuple[int, bool]:
    """The most that any counterpart who is left lacks, and whether no member lacks anything."""
    if len(group.counterparts) == 1:
        return missing, not missing
    said = group.barrier(missing)
    return max(said[worker] for worker in group.counterparts), not any(said.values())


def _summed(group: Group, members: Sequence[int], vectors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Each vector when it holds the sum. If a member is lost, it ends early."""
    if len(members) == 1:
        yield from vectors
        return
    ring, rest = _Ring(group, members), iter(vectors)
    while (batch := list(itertools.islice(rest, _AT_ONCE))) and ring.add_up(batch):
        yield from batch


class _Ring:
    """Piece p of a vector starts at seat p, goes round once to be summed, and once to be copied."""

    def __init__(self, group: Group, members: Sequence[int]) -> None:
        self._group, self._members = group, members
        self._seat, self._seats = members.index(group.id), len(members)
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
