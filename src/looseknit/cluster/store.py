"""The key-value store through which a job's workers find each other."""

import contextlib
import functools
import itertools
import os
import socket
import threading
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from looseknit.cluster.addresses import LOOPBACK, listen, route_to
from looseknit.cluster.limits import START_SECONDS
from looseknit.cluster.placement import Placement, find_placement, is_torchrun_on_one_machine
from looseknit.cluster.reports import briefing
from looseknit.errors import WorkerLostError

_job_numbers = itertools.count()


@dataclass(frozen=True)
class Rendezvous:
    """The store, and this worker's place in the job."""

    store: dist.Store
    job: int
    """Begins every key of this job's: a script may run several."""
    rank: int
    size: int
    host: str
    holds_store: bool = False
    alone: bool = False
    """Nobody else can reach the store, so nobody will ever join."""


def find_rendezvous() -> Rendezvous:
    """Use the process group that exists, else the environment, else be the only worker."""
    store: dist.Store
    if dist.is_initialized() and dist.get_world_size() > 1:
        store, rank, size = _default_group_store(), dist.get_rank(), dist.get_world_size()
        host = store.host if isinstance(store, dist.TCPStore) else socket.gethostname()
    elif (placement := find_placement()) and (placement.size > 1 or briefing()):
        store, rank, size = connect(placement), placement.rank, placement.size
        host = placement.store_address()
    else:
        return Rendezvous(dist.HashStore(), job=0, rank=0, size=1, host=LOOPBACK, alone=True)
    host = LOOPBACK if is_torchrun_on_one_machine() else host
    if found := briefing():  # WORLD_SIZE counts those that joined since
        size = found.founders
    store = of_attempt(store, os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
    holds_store = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return Rendezvous(store, next(_job_numbers), rank, size, host, holds_store)


def of_attempt(store: dist.Store, attempt: object) -> dist.Store:
    """A launcher's store outlives its workers, which it may start anew."""
    return dist.PrefixStore(f"looseknit/{attempt}", store)


def serve(listener: socket.socket) -> dist.TCPStore:
    """Hold a store on a socket of ours: left to itself, torch listens on every interface."""
    host, port = listener.getsockname()[:2]
    return dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=timedelta(seconds=START_SECONDS),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


@functools.cache
def connect(placement: Placement) -> dist.TCPStore:
    if placement.hosts_store:
        return serve(listen(placement.store_address(), placement.port))
    return reach(placement.store_address(), placement.port, START_SECONDS)


def reach(host: str, port: int, seconds: float) -> dist.TCPStore:
    route_to(host)  # torch would retry a misspelt name for minutes
    reached = []

    def call() -> None:
        with contextlib.suppress(dist.DistError):
            reached.append(dist.TCPStore(host, port, timeout=timedelta(seconds=seconds)))

    # torch's own timeout does not cover a program that accepts the call and says nothing.
    caller = threading.Thread(target=call, daemon=True)
    caller.start()
    caller.join(2 * seconds)
    if not reached:
        raise WorkerLostError(
            f"No coordinator answered at {host}:{port}. Check that it runs, that no other program "
            "has that port, and that --coordinator or MASTER_ADDR and MASTER_PORT name it."
        )
    return reached[0]


def own_client(store: dist.Store) -> dist.Store:
    """For a thread of its own: a client serves one call at a time."""
    return store.clone()  # type: ignore[attr-defined]


def _default_group_store() -> dist.Store:
    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store
