"""Sums and broadcasts over the members, which start again among the survivors."""

import functools
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from looseknit.cluster.addresses import is_loopback
from looseknit.cluster.clerk import Clerk
from looseknit.cluster.gloo import gloo_group, sever, with_collectives
from looseknit.cluster.roster import Roster
from looseknit.errors import WorkerLostError

_ATTEMPTS = 3
_BROADCAST_PIECE = 1 << 19


class Collectives:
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
        if self._nccl and is_loopback(self._address()):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        seat = members.index(self._roster.id)

        def connect(store: dist.Store) -> tuple[dist.Store, Any]:
            store = dist.PrefixStore(name, store)
            return store, gloo_group(
                store, seat, len(members), self._address(), self._limits.timeout
            )

        self._group_members = members
        store, gloo = self._clerk.result(self._clerk.begin(connect))
        gloo.set_timeout(timedelta(seconds=timeout))
        group = with_collectives(gloo, store, self._nccl, self._limits.patience)
        self._groups[group] = gloo
        if set(members) - set(self._roster.membership.members):
            self.sever()
        return group

    def sum(self, contribute: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Add up the members' tensors in place. Call it straight after a meeting.

        If a member is lost on the way, the survivors call `contribute` again and start over.
        """
        return self._together(dist.all_reduce, contribute)

    def mean(self, contribute: Callable[[], tuple[Tensor, float]]) -> Tensor:
        """sum(x) / sum(w) of the members' (x, w), in place of x."""

        def as_tensors() -> list[Tensor]:
            x, w = contribute()
            return [x, torch.tensor([w], dtype=torch.float64)]

        x, w = self.sum(as_tensors)
        return x.div_(float(w))

    def broadcast(self, read: Callable[[], Tensor]) -> None:
        """Overwrite the vector that `read` returns with the first member's, as `sum` would."""
        # gloo's timeout is for a whole message, which on a slow link must be short.
        self._together(
            functools.partial(dist.broadcast, group_src=0),
            lambda: list(read().split(_BROADCAST_PIECE)),
        )

    def forget(self, worker: int) -> None:
        if worker in self._group_members:
            self.sever()

    def sever(self, *only: dist.ProcessGroup | None) -> None:
        for group in only or list(self._groups):
            if group is not None and (gloo := self._groups.pop(group, None)) is not None:
                sever(gloo)
                if self._nccl:
                    group.abort()

    def _together(
        self, collective: Callable[..., Any], contribute: Callable[[], list[Tensor]]
    ) -> list[Tensor]:
        unexplained = 0
        while unexplained < _ATTEMPTS:
            members = self._roster.members
            if len(members) == 1:
                return contribute()
            tensors = self._attempt(collective, contribute)
            faults = [fault for fault in self._roster.meet(self._fault).values() if fault]
            if not faults:
                return tensors
            self._group, self._fault = None, faults[0]
            unexplained += members == self._roster.members
        raise WorkerLostError(
            f"The workers are alive but cannot reach each other ({self._fault}). "
            "Check the firewall, or name the right interface in GLOO_SOCKET_IFNAME."
        )

    def _count(self, tensor: Tensor, summed: bool) -> None:
        roster, members = self._roster, self._roster.members
        if summed:
            roster.meter.add_sum(tensor.nbytes, len(members))
        elif members[0] == roster.id:
            roster.meter.sent += tensor.nbytes * (len(members) - 1)

    def _attempt(
        self, collective: Callable[..., Any], contribute: Callable[[], list[Tensor]]
    ) -> list[Tensor]:
        try:
            if self._group is None or self._group_members != self._roster.members:
                self.sever(self._group)
                self._group = self.new_group(self._limits.timeout)
            tensors = contribute()
            for tensor in tensors:
                with self._roster.meter.waiting():
                    collective(tensor, group=self._group)
                self._count(tensor, summed=collective is dist.all_reduce)
            self._fault = ""
            if self._nccl:  # it returns at once, and an aborted transfer raises nothing
                torch.cuda.current_stream(self._device).synchronize()
                self._fault = "" if self._group in self._groups else "NCCL was aborted"
        except WorkerLostError:
            raise
        except RuntimeError as error:
            self._fault = str(error)
            self._roster.lookout.suspect(*self._roster.members)
            self.sever()
            return []
        return tensors
