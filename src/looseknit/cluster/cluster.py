"""One worker's hold on the others: the roster, its links, and collectives over the living."""

import functools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from looseknit.cluster.addresses import reachable_address, route_to
from looseknit.cluster.clerk import Clerk
from looseknit.cluster.collectives import Collectives
from looseknit.cluster.gloo import gloo_group
from looseknit.cluster.gloo_link import GlooLink
from looseknit.cluster.limits import Limits
from looseknit.cluster.link import Link
from looseknit.cluster.membership import CRASHED, FINISHED, View
from looseknit.cluster.reports import report
from looseknit.cluster.roster import Roster
from looseknit.cluster.store import Rendezvous, find_rendezvous, own_client
from looseknit.errors import WorkerLostError

_PARTING_SECONDS = 1.0
_EXPLAINING_SECONDS = 4.0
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
        self._device, self.address = device, route_to(rendezvous.host)
        self.collectives = Collectives(self.roster, self.clerk, device, lambda: self.address)
        self._links: dict[tuple[int, int, str], GlooLink] = {}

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
        addresses = list(self.roster.meet(self.address).values())
        self.address = reachable_address(self.address, addresses)
        if not self.roster.alone:
            self.clerk.begin(lambda store: store.set("addresses", " ".join(addresses)))

    def follow_founders(self) -> None:
        """`assemble`, for a worker that came later."""
        addresses = self.clerk.result(self.clerk.begin(lambda store: store.get("addresses")))
        self.address = reachable_address(self.address, addresses.decode().split())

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
                meter=self.roster.meter,
            )
            # Without a name, a link is asked for again and again, and must stay down.
            kept = {k: old for k, old in self._links.items() if not (k[2] and old.ended)}
            self._links = kept | {key: link}
            for worker in {self.id, peer} & membership.lost.keys():
                link.cut(membership.lost[worker])
            if self.roster.failure or not self.roster.is_member:
                link.cut("is out of reach")
        return self._links[key]

    def leave(self, error: BaseException | None) -> None:
        orderly = error is None or isinstance(error, WorkerLostError) or self.farewell
        at_fault = isinstance(error, Exception) or getattr(error, "code", None)
        how = CRASHED if at_fault and not orderly else "left after"
        farewell = FINISHED if error is None else f"{how} {type(error).__name__}: {error}"
        farewell = self.farewell or farewell.splitlines()[0].rstrip(".: ")[:500]
        if farewell.startswith(CRASHED):
            report(crashed=[(self.roster.rank, f"Worker {self.roster.rank} {farewell}.")])
        self.roster.leave(farewell, self.timeout if orderly else _PARTING_SECONDS)
        self.collectives.sever()
        deadline = time.monotonic() + _PARTING_SECONDS
        for link in self._links.values():
            link.close(deadline)
        self.clerk.close(_PARTING_SECONDS)
        if self.roster.was_last:
            self.on_last_out()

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
        timeout = self.timeout + self.roster.lookout.grace
        return gloo_group(store, int(own == high), 2, self.address, timeout)

    def _forget(self, worker: int) -> None:
        for (own, peer, _), link in self._links.items():
            if worker in (own, peer):
                link.cut(self.roster.membership.lost[worker] if worker == peer else "went on")
        self.collectives.forget(worker)

    def _forget_all(self) -> None:
        for link in self._links.values():
            link.cut(f"is out of reach. {self.roster.failure.rstrip('.')}")
        self.collectives.sever()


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
