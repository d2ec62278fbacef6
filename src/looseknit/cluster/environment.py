"""All that a worker is given from outside: its place, a coordinator, a network and a clock."""

import functools
import itertools
import logging
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import closing
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch.distributed as dist

from looseknit.cluster.addresses import LOOPBACK, listen, reachable_address, route_to
from looseknit.cluster.control.attempts import was_attempted
from looseknit.cluster.control.coordinator import Coordinator
from looseknit.cluster.control.enrolment import Seat, enrol_worker
from looseknit.cluster.control.memory import MemoryCoordinator
from looseknit.cluster.control.torch_store import (
    TorchStoreCoordinator,
    default_group_store,
    reach,
    serve,
)
from looseknit.cluster.descriptors import make_room
from looseknit.cluster.hub.invitation import Invitation, find_invitation
from looseknit.cluster.limits import JOINING_SECONDS, START_SECONDS
from looseknit.cluster.placement import (
    Placement,
    find_placement,
    is_torchrun_on_one_machine,
    is_torchruns_worker,
    torchrun_dies_of_slurms_warning,
)
from looseknit.cluster.reports import briefing, own_replica_size, report, scope_of
from looseknit.cluster.runtime import Runtime, ThreadRuntime
from looseknit.cluster.transport.memory import MemoryNetwork, MemoryTransport
from looseknit.cluster.transport.tcp import TcpTransport
from looseknit.cluster.transport.transport import Transport
from looseknit.errors import UsageError

log = logging.getLogger(__name__)

_FORWARD_USR1 = (
    "torchrun dies of SIGUSR1. If this job has sbatch's --signal=USR1, give torchrun "
    "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1, or it will not save and requeue."
)
_job_numbers = itertools.count()
_seats: dict[Invitation, Seat] = {}


@dataclass(frozen=True)
class Environment:
    rank: int
    size: int
    runtime: Runtime
    coordinator: Coordinator
    open_transport: Callable[[str], Transport]
    """At one of this machine's addresses."""
    open_store: Callable[[str], dist.Store] | None = lambda prefix: dist.HashStore()
    """For a process group of torch's, where there can be one."""
    route: str = LOOPBACK
    """The address from which it reaches the coordinator. Empty if no other host is to call it."""
    scope: str = "0"
    number: int = 0
    """Of the job within its scope: a script may run several, one after another."""
    holds_coordinator: bool = False
    alone: bool = False
    """Nobody else can reach the coordinator, so nobody will ever join."""
    replica_size: int = field(default_factory=own_replica_size)
    shares_scope: bool = False
    """With earlier attempts at the same job, as under torchrun."""

    @property
    def job(self) -> str:
        """Begins its keys at the coordinator."""
        return f"{self.scope}/{self.number}"

    def host(self, routes: Sequence[str]) -> str:
        """Where to listen, given every founder's `route`."""
        return reachable_address(self.route, routes) if self.route else LOOPBACK

    def close(self) -> None:
        self.coordinator.close()
        self.runtime.close()


given_environment: ContextVar[Environment | None] = ContextVar("environment", default=None)
"""A simulation sets it on each worker's thread."""


def find_environment(invitation: Invitation | None = None) -> Environment:
    """Use a hub, else the process group that exists, else the variables, else be alone."""
    store: dist.Store
    if given := given_environment.get():
        return given
    if invitation := invitation or find_invitation(None):
        return _through_hub(invitation)
    if dist.is_initialized() and dist.get_world_size() > 1 and own_replica_size() == 1:
        store, rank, size = default_group_store(), dist.get_rank(), dist.get_world_size()
        make_room(peers=size - 1)
        host = store.host if isinstance(store, dist.TCPStore) else socket.gethostname()
    elif (placement := find_placement()) and (placement.size > 1 or briefing()):
        store, rank, size = _connect(placement), placement.rank, placement.size
        host = placement.store_address()
    else:
        return _alone()
    route, runtime = route_to(LOOPBACK if is_torchrun_on_one_machine() else host), ThreadRuntime()
    coordinator = TorchStoreCoordinator(store)
    if rank == 0 and torchrun_dies_of_slurms_warning():
        log.warning(_FORWARD_USR1)

    def fail_the_job(refusal: str) -> None:
        report(crashed=[(rank, refusal)])

    return Environment(
        rank,
        found.founders if (found := briefing()) else size,  # WORLD_SIZE counts newcomers too
        runtime,
        coordinator,
        lambda address: TcpTransport(address, runtime.loop, f"Worker {rank}", fail_the_job),
        coordinator.new_client,
        route,
        _scope(found.job) if found else scope_of(0, 0),
        next(_job_numbers),
        holds_coordinator=rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
        shares_scope=is_torchruns_worker(),
    )


def torchrun_began_before() -> bool:
    """Its own count of restarts stays 0 on a host where nothing failed."""
    if not (placement := find_placement()) or not placement.store_is_torchruns:
        return False
    with closing(TorchStoreCoordinator(_connect(placement))) as coordinator:
        return was_attempted(coordinator)


def _through_hub(invitation: Invitation) -> Environment:
    from looseknit.cluster.control.nats import NatsCoordinator
    from looseknit.cluster.transport.nats import NatsTransport

    placement = find_placement(invited=True)
    if (found := briefing()) and invitation != find_invitation(None):
        raise UsageError("The launcher must go through the same hub. Give it that --invite.")
    make_room(peers=int(os.environ.get("LOCAL_WORLD_SIZE", "1")) - 1)
    hub = NatsCoordinator(invitation, JOINING_SECONDS)
    try:
        if found and placement:
            rank, founders, scope = placement.rank, found.founders, _scope(found.job)
        else:
            seat = _seats.get(invitation) or enrol_worker(hub, invitation.where, placement)
            _seats[invitation] = seat
            rank, founders, scope = seat.ranks[0], sum(seat.plan), scope_of(seat.job, 0)
    except BaseException:
        hub.close()
        raise
    return Environment(
        *(rank, founders, hub.runtime, hub, lambda _: NatsTransport(hub)),
        open_store=None,
        route="",
        scope=scope,
        number=next(_job_numbers),
    )


def _scope(job: int) -> str:
    """Our launchers all count the same attempts."""
    return scope_of(job, os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))


def _alone() -> Environment:
    runtime = ThreadRuntime()
    transport = MemoryTransport(MemoryNetwork(), runtime)
    return Environment(0, 1, runtime, MemoryCoordinator(), lambda _: transport, alone=True)


@functools.cache
def _connect(placement: Placement) -> dist.TCPStore:
    make_room(peers=placement.size - 1, served=placement.size * placement.hosts_store)
    if placement.hosts_store:
        return serve(listen(placement.store_address(), placement.port))
    return reach(placement.store_address(), placement.port, START_SECONDS)
