"""Sums, means and broadcasts over the members, which start again among the survivors."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from looseknit.cluster.addresses import interface_of
from looseknit.cluster.clerk import Clerk
from looseknit.cluster.gloo import abandon, gloo_group, sever, with_collectives
from looseknit.cluster.limits import SLOWEST_RATE
from looseknit.cluster.roster import Roster
from looseknit.errors import WorkerLostError

Read = Callable[[slice], Tensor]
"""Gives a span of a vector, in a tensor that may be overwritten."""
Write = Callable[[slice, Tensor], None]

_ATTEMPTS = 3
_WINDOW = 4
"""Collectives under way at once, so that a link's latency is not paid for each."""
_POLL = timedelta(milliseconds=50)


class Collectives:
    """Every member calls each method at once, straight after a meeting."""

    def __init__(
        self, roster: Roster, clerk: Clerk, device: torch.device, address: Callable[[], str]
    ) -> None:
        self._roster, self._limits, self._clerk = roster, roster.limits, clerk
        self._device, self._address = device, address
        self._nccl = False
        self._fault = ""
        self._groups: dict[dist.ProcessGroup, Any] = {}
        """Those not yet severed, each with its gloo backend."""
        self._group: dist.ProcessGroup | None = None
        self._group_members: tuple[int, ...] = ()

    def new_group(self, timeout: float) -> dist.ProcessGroup:
        """A group of the last meeting's members. Its operations fail once one of them is lost."""
        gpu = None
        if self._device.type == "cuda" and dist.is_nccl_available():
            gpu = str(torch.cuda.get_device_properties(self._device).uuid)
        gpus = self._roster.meet(gpu)
        members, name = tuple(gpus), f"group/{self._roster.meetings}"
        self._nccl = len(set(gpus.values()) - {None}) == len(members) > 1  # it shares no GPU
        if self._nccl and (interface := interface_of(self._address())):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        seat = members.index(self._roster.id)

        def connect(store: dist.Store) -> tuple[dist.Store, Any]:
            store = dist.PrefixStore(name, store)
            seconds = self._limits.timeout + self._roster.lookout.grace
            return store, gloo_group(store, seat, len(members), self._address(), seconds, _WINDOW)

        self._group_members = members
        store, gloo = self._clerk.result(self._clerk.begin(connect))
        gloo.set_timeout(timedelta(seconds=timeout))
        group = with_collectives(gloo, store, self._nccl, self._limits.patience)
        self._groups[group] = gloo
        if set(members) - set(self._roster.membership.members):
            self.sever()
        return group

    def sum(self, contribute: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Add up the members' tensors in place.

        If a member is lost on the way, the survivors call `contribute` again and start over.
        """
        sums: list[Tensor] = []

        def contributed() -> Iterator[Tensor]:  # not before the group is made: that may lose one
            sums[:] = contribute()
            yield from sorted(sums, key=lambda tensor: -tensor.nbytes)

        for _ in self._attempts():
            list(self._run(contributed()))
            if self._confer()[0]:
                break
        return sums

    def mean(self, fragments: Sequence[slice], read: Read, write: Write, w: float = 1.0) -> None:
        """Write sum(x) / sum(w) of the members' (x, w), each fragment once and in order.

        `write` may overwrite x. So that it never has to be undone, it is given a fragment only when
        every member is known to have that sum, as they must if a sum `_WINDOW` places later is
        done. After a loss, the survivors keep the means that they all have, and average the other
        fragments among themselves.
        """
        written = 0
        for _ in self._attempts():
            held: deque[Tensor] = deque()
            for total in self._run([torch.tensor([w], dtype=torch.float64)]):
                for summed in self._run(map(read, fragments[written:])):
                    held.append(summed.div_(float(total)))
                    if len(held) > _WINDOW:
                        write(fragments[written], held.popleft())
                        written += 1
            _, common = self._confer(reached=written + len(held))
            for fragment in fragments[written:common]:
                write(fragment, held.popleft())
            if (written := common) == len(fragments):
                return

    def broadcast(self, fragments: Sequence[slice], read: Read, write: Write) -> None:
        """Write the first member's vector. After a loss, start over from whoever is then first.

        It is a sum, in which no link carries it more than twice. gloo's own broadcast sends it from
        the first member to each of the others.
        """

        def own_part(fragment: slice) -> Tensor:
            is_first = self._roster.members[0] == self._roster.id
            return read(fragment) if is_first else read(fragment).fill_(-0.0)  # changes no bit

        for _ in self._attempts():
            received = self._run(map(own_part, fragments))
            for values, fragment in zip(received, fragments, strict=False):
                write(fragment, values)
            if self._confer()[0]:
                return

    def forget(self, worker: int) -> None:
        if worker in self._group_members:
            self.sever()

    def sever(self, *only: dist.ProcessGroup | None) -> None:
        for group in only or list(self._groups):
            if group is not None and (gloo := self._groups.pop(group, None)) is not None:
                sever(gloo)
                if self._nccl:
                    group.abort()

    def _attempts(self) -> Iterator[None]:
        """Any number that lose a member, and a few that fail with no such reason."""
        unexplained = 0
        while unexplained < _ATTEMPTS:
            members, self._fault = self._roster.members, ""
            yield
            unexplained += members == self._roster.members
        raise WorkerLostError(
            f"The workers are alive but cannot reach each other ({self._fault}). "
            "Check the firewall, or name the right interface in GLOO_SOCKET_IFNAME."
        )

    def _confer(self, reached: int = 0) -> tuple[bool, int]:
        """End an attempt: whether it went well on all who are left, and the least that they did."""
        if len(self._roster.members) == 1 and not self._fault:
            return True, reached
        faults, places = zip(*self._roster.meet([self._fault, reached]).values(), strict=True)
        if any(faults):
            self.sever(self._group)
            self._group, self._fault = None, next(filter(None, faults))
        return not any(faults), min(places)

    def _run(self, tensors: Iterable[Tensor]) -> Iterator[Tensor]:
        """Each tensor when it holds the sum. At a fault it takes note, and ends early."""
        roster = self._roster
        if len(roster.members) == 1:
            yield from tensors
            return
        try:
            if self._group is None or self._group_members != roster.members:
                self.sever(self._group)
                self._group = self.new_group(self._limits.timeout)
            with roster.transferring():
                yield from self._overlapped(tensors)
        except WorkerLostError:
            raise
        except RuntimeError as error:
            self._fault, roster.own.failed = str(error), roster.meetings + 1
            roster.lookout.suspect(*roster.members)
            self.sever()

    def _overlapped(self, tensors: Iterable[Tensor]) -> Iterator[Tensor]:
        """The first tensor must be the largest: the time allowed for each follows from it.

        gloo shows no progress, so that is enough for a whole window to cross the thinnest link. It
        matters only between live workers, as the roster finds those that are dead or frozen.
        """
        gloo, running = self._live_backend(), deque[tuple[Tensor, Any]]()
        try:
            for index, tensor in enumerate(tensors):
                if index == 0:
                    crossing = 2 * _WINDOW * tensor.nbytes / SLOWEST_RATE
                    gloo.set_timeout(timedelta(seconds=self._limits.lease + crossing))
                running.append((tensor, dist.all_reduce(tensor, group=self._group, async_op=True)))
                self._roster.meter.add_sum(tensor.nbytes, len(self._group_members))
                if len(running) == _WINDOW:
                    yield self._finish_first(running)
            while running:
                yield self._finish_first(running)
        finally:
            if running:
                self.sever(self._group)
                abandon(gloo)

    def _finish_first(self, running: deque[tuple[Tensor, Any]]) -> Tensor:
        tensor, work = running[0]
        with self._roster.meter.waiting():
            if self._nccl and tensor.is_cuda:  # it returns at once, and an abort raises nothing
                work.wait()
                torch.cuda.current_stream(self._device).synchronize()
                self._live_backend()
            else:
                while not work.is_completed():  # no closed socket wakes a half-done transfer
                    self._live_backend()
                    with contextlib.suppress(RuntimeError):
                        work.wait(_POLL)
                work.wait()
        running.popleft()
        return tensor

    def _live_backend(self) -> Any:
        """Raises as a collective does, once one can no longer end well."""
        if self._group is None or (gloo := self._groups.get(self._group)) is None:
            raise RuntimeError("a member was lost")
        if any(other.failed > self._roster.meetings for other in self._roster.others()):
            raise RuntimeError("another member's connection failed")
        return gloo
