"""One worker's hold on the others: the roster, its links, and collectives over the living."""

import functools
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from looseknit.cluster.addresses import is_loopback, reachable_address, route_to
from looseknit.cluster.clerk import Clerk
from looseknit.cluster.gloo import gloo_group, sever, with_collectives
from looseknit.cluster.gloo_link import GlooLink
from looseknit.cluster.limits import Limits
from looseknit.cluster.link import Link
from looseknit.cluster.membership import FINISHED, View
from looseknit.cluster.roster import Roster
from looseknit.cluster.store import Rendezvous, find_rendezvous, own_client
from looseknit.errors import WorkerLostError

_ATTEMPTS = 3
_PARTING_SECONDS = 1.0
_EXPLAINING_SECONDS = 4.0
_BROADCAST_PIECE = 1 << 19
_BROKEN_GROUP = re.compile("gloo/transport|caused pair closure")


class Cluster:
    def __init__(self, rendezvous: Rendezvous, device: torch.device, limits: Limits) -> None:
        self.rank, self.timeout, self.patience = rendezvous.rank, limits.timeout, limits.patience
        self.roster = Roster(rendezvous, limits)
        self.roster.on_loss, self.roster.on_failure = self._forget, self._forget_all
        self._store = dist.PrefixStore(str(rendezvous.job), rendezvous.store)
        self.clerk = Clerk(self._store, self.roster)
        self.farewell = ""
        """What to tell the others on leaving, if not the exception."""
        self.on_last_out: Callable[[], None] = lambda: None
        self._device, self._address = device, route_to(rendezvous.host)
        self._nccl = False
        self._fault = ""
        self._links: dict[tuple[int, int, str], GlooLink] = {}
        self._groups: dict[dist.ProcessGroup, Any] = {}
        """Those not yet severed, each with its gloo backend."""
        self._group: dist.ProcessGroup | None = None
        self._group_members: tuple[int, ...] = ()

    @property
    def id(self) -> int:
        return self.roster.id

    @property
    def size(self) -> int:
        return self.roster.founders

    @property
    def views(self) -> Sequence[View]:
        return self.roster.membership.views

    @property
    def version(self) -> int:
        return self.roster.version

    def assemble(self) -> None:
        """Wait for the other founders, and settle how to reach them."""
        addresses = list(self.roster.meet(self._address).values())
        self._address = reachable_address(self._address, addresses)
        if not self.roster.alone:
            self.clerk.begin(lambda store: store.set("addresses", " ".join(addresses)))

    def follow_founders(self) -> None:
        """`assemble`, for a worker that came later."""
        addresses = self.clerk.result(self.clerk.begin(lambda store: store.get("addresses")))
        self._address = reachable_address(self._address, addresses.decode().split())

    def require_all(self) -> None:
        if len(self.roster.members) < self.size:
            raise WorkerLostError(self.first_loss())

    def first_loss(self) -> str:
        """Where no worker can be spared, the first to go is why the others went."""
        membership = self.roster.membership
        founders = (worker for worker in list(membership.lost) if worker < self.size)
        return next(map(membership.fate, founders), "")

    def explain(self, error: BaseException) -> WorkerLostError | None:
        """The loss behind an error from a link or from inside DDP, if that is what it is."""
        in_ddp = isinstance(error, RuntimeError) and _BROKEN_GROUP.search(str(error))
        if not isinstance(error, WorkerLostError) and not in_ddp:
            return None
        self.roster.lookout.suspect(*self.roster.members)
        try:
            self.roster.wait(self.first_loss, seconds=_EXPLAINING_SECONDS)
        except WorkerLostError as failure:
            return failure
        unexplained = "A worker closed its link, or kept the others waiting too long."
        return WorkerLostError(self.first_loss() or (unexplained if in_ddp else str(error)))

    def link(self, peer: int, capacity: int, name: str = "") -> Link:
        key, membership = (self.id, peer, name), self.roster.membership
        if key not in self._links:
            link = GlooLink(
                membership.ranks[peer],
                self.patience,
                capacity,
                self._device,
                connect=functools.partial(self._connect_pair, *key),
                on_closed=functools.partial(self.roster.lookout.suspect, peer),
            )
            # Without a name, a link is asked for again and again, and must stay down.
            kept = {k: old for k, old in self._links.items() if not (k[2] and old.ended)}
            self._links = kept | {key: link}
            for worker in {self.id, peer} & membership.lost.keys():
                link.cut(membership.lost[worker])
            if self.roster.failure or not self.roster.is_member:
                link.cut("is out of reach")
        return self._links[key]

    def new_group(self, timeout: float) -> dist.ProcessGroup:
        """A group of the last meeting's members. Its operations fail once one of them is lost."""
        gpu = None
        if self._device.type == "cuda" and dist.is_nccl_available():
            gpu = str(torch.cuda.get_device_properties(self._device).uuid)
        gpus = self.roster.meet(gpu)
        members, name = tuple(gpus), f"group/{self.roster.meetings}"
        self._nccl = len(set(gpus.values()) - {None}) == len(members) > 1  # it shares no GPU
        if self._nccl and is_loopback(self._address):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        seat = members.index(self.id)

        def connect(store: dist.Store) -> tuple[dist.Store, Any]:
            store = dist.PrefixStore(name, store)
            return store, gloo_group(store, seat, len(members), self._address, self.timeout)

        self._group_members = members
        store, gloo = self.clerk.result(self.clerk.begin(connect))
        gloo.set_timeout(timedelta(seconds=timeout))
        group = with_collectives(gloo, store, self._nccl, self.patience)
        self._groups[group] = gloo
        if set(members) - set(self.roster.membership.members):
            self._sever_groups()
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

    def leave(self, error: BaseException | None) -> None:
        orderly = error is None or isinstance(error, WorkerLostError) or self.farewell
        farewell = FINISHED if error is None else f"left with {type(error).__name__}: {error}"
        farewell = self.farewell or farewell.splitlines()[0].rstrip(".: ")[:500]
        self.roster.leave(farewell, self.timeout if orderly else _PARTING_SECONDS)
        self._sever_groups()
        deadline = time.monotonic() + _PARTING_SECONDS
        for link in self._links.values():
            link.close(deadline)
        self.clerk.close(_PARTING_SECONDS)
        if self.roster.was_last:
            self.on_last_out()

    def _together(
        self, collective: Callable[..., Any], contribute: Callable[[], list[Tensor]]
    ) -> list[Tensor]:
        unexplained = 0
        while unexplained < _ATTEMPTS:
            members = self.roster.members
            if len(members) == 1:
                return contribute()
            tensors = self._attempt(collective, contribute)
            faults = [fault for fault in self.roster.meet(self._fault).values() if fault]
            if not faults:
                return tensors
            self._group, self._fault = None, faults[0]
            unexplained += members == self.roster.members
        raise WorkerLostError(
            f"The workers are alive but cannot reach each other ({self._fault}). "
            "Check the firewall, or name the right interface in GLOO_SOCKET_IFNAME."
        )

    def _attempt(
        self, collective: Callable[..., Any], contribute: Callable[[], list[Tensor]]
    ) -> list[Tensor]:
        try:
            if self._group is None or self._group_members != self.roster.members:
                self._sever_groups(self._group)
                self._group = self.new_group(self.timeout)
            tensors = contribute()
            for tensor in tensors:
                collective(tensor, group=self._group)
            self._fault = ""
            if self._nccl:  # it returns at once, and an aborted transfer raises nothing
                torch.cuda.current_stream(self._device).synchronize()
                self._fault = "" if self._group in self._groups else "NCCL was aborted"
        except WorkerLostError:
            raise
        except RuntimeError as error:
            self._fault = str(error)
            self.roster.lookout.suspect(*self.roster.members)
            self._sever_groups()
            return []
        return tensors

    def _connect_pair(self, own: int, peer: int, name: str, link: Link) -> Any:
        low, high = sorted((own, peer))
        try:
            store = dist.PrefixStore(f"link/{low}/{high}/{name}", own_client(self._store))
            # The other end may be busy for minutes, and nothing can interrupt gloo's own wait.
            store.set(f"here/{own}", "")
            began = time.monotonic()
            while not link.fault and not store.check([f"here/{peer}"]):
                time.sleep(min((time.monotonic() - began) / 4, 0.25))
        except dist.DistError:
            link.cut("is out of reach")
        if link.fault:
            return None
        return gloo_group(store, int(own == high), 2, self._address, self.timeout)

    def _forget(self, worker: int) -> None:
        for (own, peer, _), link in self._links.items():
            if worker in (own, peer):
                link.cut(self.roster.membership.lost[worker] if worker == peer else "went on")
        if worker in self._group_members:
            self._sever_groups()

    def _forget_all(self) -> None:
        for link in self._links.values():
            link.cut(f"is out of reach. {self.roster.failure.rstrip('.')}")
        self._sever_groups()

    def _sever_groups(self, *only: dist.ProcessGroup | None) -> None:
        for group in only or list(self._groups):
            if group is not None and (gloo := self._groups.pop(group, None)) is not None:
                sever(gloo)
                if self._nccl:
                    group.abort()


@contextmanager
def join_cluster(device: torch.device, limits: Limits) -> Iterator[Cluster]:
    cluster = Cluster(find_rendezvous(), device, limits)
    try:
        cluster.roster.start()
        yield cluster
    except BaseException as error:
        cluster.leave(error)
        raise
    cluster.leave(None)
