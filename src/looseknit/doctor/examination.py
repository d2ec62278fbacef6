"""One worker's part in `looseknit doctor`."""

import functools
import itertools
import platform
import socket
from importlib.metadata import version
from typing import Any

import torch

from looseknit.cluster.addresses import is_loopback, named_interface
from looseknit.cluster.control.rendezvous import PROTOCOL
from looseknit.cluster.group import Group, join_group
from looseknit.cluster.hub import subjects
from looseknit.cluster.limits import Limits
from looseknit.cluster.placement import find_placement
from looseknit.cluster.process_groups import NcclTrial, try_nccl
from looseknit.cluster.transport.link import Link
from looseknit.cluster.transport.message import Message
from looseknit.doctor import probe
from looseknit.doctor.findings import Findings
from looseknit.errors import WorkerLostError
from looseknit.job.agreement import differences
from looseknit.strategies.gossip.graph import neighbours

Pair = tuple[int, int]

_ALL_PAIRS_UP_TO = 6


def examine(timeout: float, patience: float) -> Findings:
    """The `workers`, the `links` that work, and the `problems`. Every worker gets the same."""
    with join_group(torch.device("cpu"), Limits(timeout, patience)) as group:
        gather = group.rendezvous.gather
        workers = gather("workers", _about(group))
        problems = _mismatches(workers)
        links, broken = [], []
        for number, pairs in enumerate(_rounds(list(workers))):
            for found in gather(f"links{number}", _probe(group, pairs)).values():
                links += [found] if isinstance(found, dict) else []
                broken += [tuple(found)] if isinstance(found, list) else []
        is_whole = not (problems or broken or group.rendezvous.absent)
        nccl = _try_nccl(group, workers) if is_whole else NcclTrial()
        gather("end", None)
    problems += [f"Worker {rank} {why}." for rank, why in group.rendezvous.absent.items()]
    explain = _unreachable if group.environment.route else _silent_through_hub
    problems += [explain(workers, a, b) for a, b in sorted(set(broken))]
    links.sort(key=lambda link: (link["from"], link["to"]))
    problems += [nccl.failure] if nccl.failure else []
    listed = [about | {"nccl": nccl.backend is not None} for about in workers.values()]
    return {"workers": listed, "links": links, "problems": problems}


def _try_nccl(group: Group, workers: dict[int, dict[str, Any]]) -> NcclTrial:
    """On the GPUs that training would take. It cannot go through a hub."""
    if not group.environment.route or not all(about["gpus"] for about in workers.values()):
        return NcclTrial()
    local_rank = placement.local_rank if (placement := find_placement()) else 0
    return try_nccl(group, torch.device("cuda", local_rank % workers[group.rank]["gpus"]))


def _about(group: Group) -> dict[str, Any]:
    return {
        "rank": group.rank,
        "host": socket.gethostname(),
        "address": group.host if group.environment.route else subjects.member_of(group.address),
        "interface": named_interface() if group.environment.route not in ("", group.host) else "",
        "gpus": torch.cuda.device_count(),
        "looseknit": version("looseknit"),
        "protocol": PROTOCOL,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }


def _mismatches(workers: dict[int, dict[str, Any]]) -> list[str]:
    versions = {
        rank: {name: str(about[name]).split("+")[0] for name in ("looseknit", "torch")}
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


def _probe(group: Group, pairs: list[Pair]) -> dict[str, Any] | Pair | None:
    """What this worker measured of its pair's link, or the pair if it has no direct one."""
    for pair in (pair for pair in pairs if group.rank in pair):
        peer = sum(pair) - group.rank
        link = group.link(peer)
        receive = functools.partial(_receive, group, link)
        try:
            for sender in pair:
                if sender == group.rank:
                    speed = probe.measure(link, receive)
                else:
                    probe.echo(link, receive)
        except WorkerLostError:
            return pair
        if group.agent.router.route_to(group.membership.addresses[peer]):
            return pair
        return {"from": group.rank, "to": peer} | speed._asdict()
    return None


def _receive(group: Group, link: Link) -> Message:
    if not group.wait(lambda: link.has_mail() or link.fault, seconds=group.limits.timeout):
        link.cut("sent nothing")
    return link.receive()


def _silent_through_hub(workers: dict[int, dict[str, Any]], a: int, b: int) -> str:
    return (
        f"Workers {a} of {workers[a]['address']} and {b} of {workers[b]['address']} heard nothing "
        "from each other through the hub. Run `looseknit doctor --invite` by itself on each."
    )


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
