"""One worker's part in `looseknit doctor`."""

import itertools
import platform
import socket
from importlib.metadata import version
from typing import Any

import torch

from looseknit.cluster.addresses import is_loopback, named_interface
from looseknit.cluster.cluster import Cluster, join_cluster
from looseknit.cluster.limits import Limits
from looseknit.doctor import probe
from looseknit.errors import WorkerLostError
from looseknit.job.agreement import PROTOCOL, differences
from looseknit.strategies.gossip.graph import neighbours

Pair = tuple[int, int]
Findings = dict[str, list[Any]]

_ALL_PAIRS_UP_TO = 6


def examine(timeout: float, patience: float) -> Findings:
    """The `workers`, the `links` that work, and the `problems`. Every worker gets the same."""
    with join_cluster(torch.device("cpu"), Limits(timeout, patience)) as cluster:
        routed = cluster.address
        cluster.assemble()
        workers = cluster.roster.meet(_about(cluster, routed))
        problems = [cluster.first_loss()] if len(workers) < cluster.size else []
        problems += _mismatches(workers)
        links, broken = [], []
        for pairs in _rounds(list(workers)):
            for found in cluster.roster.meet(_probe(cluster, pairs)).values():
                links += [found] if isinstance(found, dict) else []
                broken += [tuple(found)] if isinstance(found, list) else []
        cluster.require_all()
    problems += [_unreachable(workers, a, b) for a, b in sorted(set(broken))]
    links.sort(key=lambda link: (link["from"], link["to"]))
    return {"workers": list(workers.values()), "links": links, "problems": problems}


def _about(cluster: Cluster, routed: str) -> dict[str, Any]:
    """`routed` is the address from which it reaches the coordinator."""
    return {
        "rank": cluster.rank,
        "host": socket.gethostname(),
        "address": cluster.address,
        "interface": named_interface() if cluster.address != routed else "",
        "gpus": torch.cuda.device_count(),
        "looseknit": version("looseknit"),
        "protocol": PROTOCOL,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }


def _mismatches(workers: dict[int, dict[str, Any]]) -> list[str]:
    versions = {
        rank: {name: str(about[name]).split("+")[0] for name in ("looseknit", "protocol", "torch")}
        for rank, about in workers.items()
    }
    listed = differences(versions)
    return [f"Versions differ. Install the same ones everywhere.{listed}"] if listed else []


def _rounds(ranks: list[int]) -> list[list[Pair]]:
    """In a small job every pair, one at a time. In a large one gossip's pairs, many at once."""
    if len(ranks) <= _ALL_PAIRS_UP_TO:
        return [[pair] for pair in itertools.combinations(ranks, 2)]
    rounds: list[dict[int, Pair]] = []
    for a in ranks:
        for b in (other for other in neighbours(a, ranks, len(ranks)) if other > a):
            if (free := next((r for r in rounds if a not in r and b not in r), None)) is None:
                rounds.append(free := {})
            free[a] = free[b] = a, b
    return [sorted(set(pairs.values())) for pairs in rounds]


def _probe(cluster: Cluster, pairs: list[Pair]) -> dict[str, Any] | Pair | None:
    """What this worker measured of its pair's link, or the pair if the link is down."""
    for pair in (pair for pair in pairs if cluster.id in pair):
        peer = sum(pair) - cluster.id
        link = cluster.link(peer, probe.CAPACITY)
        try:
            for sender in pair:
                if sender == cluster.id:
                    speed = probe.measure(link, cluster.timeout)
                else:
                    probe.echo(link, cluster.timeout)
        except WorkerLostError:
            return pair
        return {"from": cluster.id, "to": peer} | speed._asdict()
    return None


def _unreachable(workers: dict[int, dict[str, Any]], a: int, b: int) -> str:
    ends = [workers[a], workers[b]]
    who = f"Workers {a} at {ends[0]['address']} and {b} at {ends[1]['address']} cannot connect."
    for end in (end for end in ends if end["interface"]):
        return (
            f"{who} GLOO_SOCKET_IFNAME puts worker {end['rank']} on the interface "
            f"{end['interface']}. Unset it, or name one that the others can reach."
        )
    if sum(is_loopback(end["address"]) for end in ends) == 1:
        return f"{who} One is on loopback. Name the right interface in GLOO_SOCKET_IFNAME."
    return (
        f"{who} Both reach the coordinator's port, but workers also use TCP ports that the system "
        "picks. Let the firewall pass all of them between these addresses, with no NAT."
    )
