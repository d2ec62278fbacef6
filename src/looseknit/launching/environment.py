"""The variables that tell a worker its place: the ones that torchrun sets."""

import os

from looseknit.cluster.addresses import interface_of, route_to
from looseknit.launching.hosts import Hosts


def environment_of(rank: int, hosts: Hosts) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    place = {
        "RANK": rank,
        "LOCAL_RANK": hosts.ranks.index(rank),
        "WORLD_SIZE": max(hosts.founders, hosts.ranks.stop),
        "LOCAL_WORLD_SIZE": len(hosts.ranks),
        "MASTER_ADDR": hosts.host,
        "MASTER_PORT": hosts.port,
        # A script's own init_process_group then uses our store, as it would torchrun's.
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RESTART_COUNT": hosts.own.attempt,
    }
    defaults = {"OMP_NUM_THREADS": str(max(1, (cores or 1) // len(hosts.ranks)))}
    if interface := interface_of(route_to(hosts.host)):  # for the groups that a script makes itself
        defaults |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    return defaults | dict(os.environ) | {name: str(value) for name, value in place.items()}
