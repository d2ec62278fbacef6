"""The variables that tell a worker its place: the ones that torchrun sets."""

import os

from looseknit.cluster.hub.invitation import INVITE_VARIABLE
from looseknit.launching.hosts import Hosts

_OF_COORDINATORS = (INVITE_VARIABLE, "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE")


def environment_of(rank: int, hosts: Hosts) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    ranks, finder = hosts.seat.ranks, hosts.finder
    place: dict[str, object] = {
        "RANK": rank,
        "LOCAL_RANK": ranks.index(rank),
        "WORLD_SIZE": max(sum(hosts.seat.plan), ranks.stop),
        "LOCAL_WORLD_SIZE": len(ranks),
        "TORCHELASTIC_RESTART_COUNT": hosts.own.attempt,
    }
    defaults = {"OMP_NUM_THREADS": str(max(1, (cores or 1) // len(ranks)))}
    inherited = {name: text for name, text in os.environ.items() if name not in _OF_COORDINATORS}
    return (
        defaults
        | finder.defaults()
        | inherited
        | {n: str(v) for n, v in (place | finder.variables()).items()}
    )
