"""Telling workers how they differ, before any weights move."""

import hashlib
import logging
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from looseknit.cluster.group import Group
from looseknit.errors import UsageError
from looseknit.replica import Replica
from looseknit.replica.checks import checksum
from looseknit.replica.fragments import dense_strides
from looseknit.replica.optimizers import Optimizers
from looseknit.replica.shards import is_sharded
from looseknit.strategies.base import Strategy

log = logging.getLogger(__name__)

LAYOUT = "a replica"

_IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")  # these follow the device
_MOST_SHOWN = 8
_LONGEST_SHOWN = 200


def describe_tensor(tensor: Tensor) -> str:
    is_plain = tensor.layout != torch.strided or tensor.is_contiguous()
    layout = "" if is_plain else f" with strides {dense_strides(tensor)}"
    return f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)}{layout}"


def describe(
    replica: Replica, strategy: Strategy, settings: Mapping[str, Any], state: Iterable[str]
) -> dict[str, str]:
    """All that workers must have in common."""
    facts = {"the strategy": f"{strategy.name} {vars(strategy) or ''}".strip()}
    if replica.seat.size > 1:
        facts[LAYOUT] = f"{replica.seat.size} workers" + ", sharded" * replica.is_sharded
    facts |= {f"setting {name}": str(value) for name, value in settings.items()}
    facts |= {f"state {name}": "present" for name in state}
    for name, tensor in replica.parameters.items():
        mark = replica.buffers.frozen_checksums.get(name)
        if mark is not None and is_sharded(tensor):
            mark = checksum([tensor.full_tensor()])  # type: ignore[attr-defined]
        frozen = "" if mark is None else f", frozen with checksum {mark:08x}"
        facts[f"parameter {name}"] = describe_tensor(tensor) + frozen
    facts |= {f"buffer {name}": describe_tensor(b) for name, b in replica.buffers.current().items()}
    facts["the order of parameters"] = f"{zlib.crc32(' '.join(replica.parameters).encode()):08x}"
    return facts


def describe_optimizers(optimizers: Optimizers) -> dict[str, str]:
    facts = {"the optimizer": optimizers.kind}
    for index, group in enumerate(optimizers.groups()):
        for key, value in group.items():
            value = value.tolist() if isinstance(value, Tensor) and not value.dim() else value
            if isinstance(value, int | float | tuple) and key not in _IMPLEMENTATION:
                facts[f"{key} of group {index}"] = str(value)
    return facts


def require_agreement(group: Group, facts: dict[str, str]) -> None:
    if listed := _compare(group, facts):
        frozen = " Frozen weights are never sent: seed or load them alike." * ("frozen" in listed)
        raise UsageError(
            f"The workers differ:{listed}\nGive all the same model, data and settings.{frozen}"
        )


def warn_of(group: Group, facts: dict[str, str]) -> bool:
    """For differences that may be meant. Returns whether there are any."""
    if listed := _compare(group, facts):
        log.warning("The workers differ:%s", listed)
    return bool(listed)


def differences(facts_by_rank: Mapping[int, Mapping[str, str]]) -> str:
    """A line for each fact on which workers differ; empty if there is none."""
    lines = []
    for name in dict.fromkeys(name for facts in facts_by_rank.values() for name in facts):
        holders = defaultdict(list)
        for rank, facts in facts_by_rank.items():
            holders[facts.get(name, "absent")].append(str(rank))
        if len(holders) > 1:
            sides = (f"{v[:_LONGEST_SHOWN]} on worker {', '.join(r)}" for v, r in holders.items())
            lines.append(f"{name}: {'; '.join(sides)}")
    return _listed(lines)


def changes(theirs: Mapping[str, str], ours: Mapping[str, str], where: str) -> str:
    """As `differences`, between this worker and what it is given."""
    pairs = {
        name: (theirs.get(name, "absent"), ours.get(name, "absent")) for name in {**theirs, **ours}
    }
    return _listed(
        [
            f"{name}: {there[:_LONGEST_SHOWN]} {where}; {here[:_LONGEST_SHOWN]} here"
            for name, (there, here) in pairs.items()
            if there != here and {there, here} != {"absent", "None"}
        ]
    )


def _listed(lines: list[str]) -> str:
    if len(lines) > _MOST_SHOWN:
        lines[_MOST_SHOWN:] = [f"and {len(lines) - _MOST_SHOWN} more"]
    return "".join(f"\n  {line}" for line in lines)


def _compare(group: Group, facts: dict[str, str]) -> str:
    """By a digest first, as the facts of a deep model would take a thin link seconds."""
    digest = hashlib.sha256(str(sorted(facts.items())).encode()).hexdigest()[:16]
    are_equal = len(set(group.barrier(digest).values())) == 1
    return "" if are_equal else differences(group.barrier(facts))
