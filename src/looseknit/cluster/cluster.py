"""One worker's hold on the others: the roster, its links, and collectives over the living."""

import functools
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from looseknit.cluster.addresses import is_loopback, reachable_address, route_to
from looseknit.cluster.gloo import gloo_group, sever, with_collectives
from looseknit.cluster.gloo_link import GlooLink
from looseknit.cluster.limits import STALL_SECONDS
from looseknit.cluster.link import Link
from looseknit.cluster.roster import Roster
from looseknit.cluster.store import Rendezvous, find_rendezvous, own_client
from looseknit.errors import WorkerLostError

_ATTEMPTS = 3
_PARTING_SECONDS = 1.0
_BROADCAST_PIECE = 1 << 19
_BROKEN_GROUP = re.compile("gloo/transport|caused pair closure")


class Cluster:
    def __init__(self, rendezvous: Rendezvous, device: torch.device, timeout: float) -> None:
        self.rank, self.size, self.timeout = rendezvous.rank, rendezvous.size, timeout
        self._store, self._device = rendezvous.store, device
        self._address = route_to(rendezvous.host)
        self._nccl = False
        self._fault = ""
        self._links: dict[int, GlooLink] = {}
        self._groups: dict[dist.ProcessGroup, Any] = {}
        """Those not yet severed, each with its gloo backend."""
        self._group: dist.ProcessGroup | None = None
        self._group_members: tuple[int, ...] = ()
        self.roster = Roster(self._store, self.rank, self.size, timeout)
        self.roster.on_loss, self.roster.on_failure = self._forget, self._forget_all

    def assemble(self) -> None:
        """Wait for every worker, and settle how to reach them."""
        gpu = None
        if self._device.type == "cuda" and dist.is_nccl_available():
            gpu = str(torch.cuda.get_device_properties(self._device).uuid)
        workers = self.roster.meet({"address": self._address, "gpu": gpu}).values()
        if len(workers) < self.size:
            raise WorkerLostError(f"{self.losses()} The job needs all {self.size} to start.")
        self._address = reachable_address(self._address, (w["address"] for w in workers))
        self._nccl = len({w["gpu"] for w in workers} - {None}) == self.size  # it shares no GPU
        if self._nccl and is_loopback(self._address):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")

    def losses(self) -> str:
        lost = sorted(self.roster.lost.items())
        return " ".join(f"Worker {rank} {reason}." for rank, reason in lost)

    def link(self, peer: int, capacity: int) -> Link:
        if peer not in self._links:
            connect = functools.partial(self._connect_pair, peer)
            self._links[peer] = GlooLink(peer, connect, capacity, self._device)
            if peer in self.roster.lost:
                self._forget(peer)
        return self._links[peer]

    def new_group(self, timeout: float) -> dist.ProcessGroup:
        """A group of the last meeting's members. Its operations fail once one of them is lost."""
        members = self.roster.members
        name = f"group/{self.roster.own.meeting}"
        store = dist.PrefixStore(name, self._store)
        gloo = gloo_group(
            store, members.index(self.rank), len(members), self._address, self.timeout
        )
        gloo.set_timeout(timedelta(seconds=timeout))
        group = with_collectives(gloo, store, self._nccl, timeout)
        self._groups[group] = gloo
        return group

    def sum(self, contribute: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Add up the members' tensors in place. Call it straight after a meeting.

        If a member is lost on the way, the survivors call `contribute` again and start over.
        """
        for _ in range(_ATTEMPTS):
            tensors = contribute()
            if self._attempt(dist.all_reduce, tensors):
                return tensors
        raise self._unreachable()

    def mean(self, contribute: Callable[[], tuple[Tensor, float]]) -> Tensor:
        """sum(x) / sum(w) of the members' (x, w), in place of x."""

        def as_tensors() -> list[Tensor]:
            x, w = contribute()
            return [x, torch.tensor([w], dtype=torch.float64)]

        x, w = self.sum(as_tensors)
        return x.div_(float(w))

    def broadcast(self, tensors: list[Tensor]) -> None:
        """Give every member the first member's vectors. Call it straight after a meeting."""
        # gloo's timeout is for a whole message, which on a slow link must be short.
        tensors = [piece for tensor in tensors for piece in tensor.split(_BROADCAST_PIECE)]
        for _ in range(_ATTEMPTS):
            # A failed attempt may leave a mixture, but then all still end with the same one.
            if self._attempt(functools.partial(dist.broadcast, group_src=0), tensors):
                return
        raise self._unreachable()

    def leave(self, error: BaseException | None) -> None:
        farewell = "finished" if error is None else f"left with {type(error).__name__}: {error}"
        linger = self.timeout if error is None else _PARTING_SECONDS
        self.roster.leave(farewell.splitlines()[0].rstrip(".")[:500], linger)
        self._sever_groups()
        deadline = time.monotonic() + _PARTING_SECONDS
        for link in self._links.values():
            link.close(deadline)

    def _attempt(self, collective: Callable[..., Any], tensors: list[Tensor]) -> bool:
        """Whether it worked for every worker that is still alive."""
        if len(self.roster.members) == 1 or not tensors:
            return True
        try:
            if self._group is None or self._group_members != self.roster.members:
                self._group_members = self.roster.members
                self._group = self.new_group(STALL_SECONDS if self._nccl else self.timeout)
            for tensor in tensors:
                collective(tensor, group=self._group)
            self._fault = ""
            if self._nccl:  # it returns at once, and an aborted transfer raises nothing
                torch.cuda.current_stream(self._device).synchronize()
                self._fault = "" if self._group in self._groups else "NCCL was aborted"
        except RuntimeError as error:
            self._fault = str(error)
            self._sever_groups()
        faults = [fault for fault in self.roster.meet(self._fault).values() if fault]
        if faults:
            self._group, self._fault = None, faults[0]
        return not faults

    def _unreachable(self) -> WorkerLostError:
        return WorkerLostError(
            f"The workers are alive but cannot reach each other ({self._fault}). "
            "Check the firewall, or name the right interface in GLOO_SOCKET_IFNAME."
        )

    def _connect_pair(self, peer: int) -> Any:
        low, high = sorted((self.rank, peer))
        store = dist.PrefixStore(f"link/{low}/{high}", own_client(self._store))
        return gloo_group(store, int(self.rank == high), 2, self._address, self.timeout)

    def _forget(self, peer: int) -> None:
        if peer in self._links:
            self._links[peer].cut(self.roster.lost[peer])
        self._sever_groups()

    def _forget_all(self, failure: str) -> None:
        for link in list(self._links.values()):
            link.cut(f"is out of reach. {failure.rstrip('.')}")
        self._sever_groups()

    def _sever_groups(self) -> None:
        groups, self._groups = self._groups, {}
        for group, gloo in groups.items():
            sever(gloo)
            if self._nccl:
                group.abort()


@contextmanager
def join_cluster(device: torch.device, timeout: float) -> Iterator[Cluster]:
    cluster = Cluster(find_rendezvous(), device, timeout)
    try:
        cluster.assemble()
        yield cluster
    except BaseException as error:
        if isinstance(error, RuntimeError) and _BROKEN_GROUP.search(str(error)):  # inside DDP
            lost = WorkerLostError(cluster.losses() or "A worker closed its link.")
            cluster.leave(lost)
            raise lost from error
        cluster.leave(error)
        raise
    cluster.leave(None)
