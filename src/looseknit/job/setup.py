"""What a run was set up with. Each checkpoint holds it, and a script that resumes must match it.

A checkpoint's rates replace the script's, so a change to those would otherwise be ignored.
"""

import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from looseknit.job.data.fingerprint import Fingerprint


@dataclass
class Setup:
    run: str = ""
    """The id of its folder."""
    workers: int = 0
    rates: dict[str, str] = field(default_factory=dict)
    """The optimizer's and the schedulers' settings before the first step."""
    code: dict[str, str] = field(default_factory=dict)
    """What no checkpoint replaces, so a change takes effect while any training is left."""
    loaders: list[Fingerprint] = field(default_factory=list)
    """Those that the script made before it began to train."""


def describe_schedules(state: Mapping[str, Any]) -> dict[str, str]:
    return {
        f"{key} of {name}": str(value)
        for name, scheduler in _schedulers(state)
        for key, value in vars(scheduler).items()
        if "milestones" in key or (key[0] != "_" and isinstance(value, int | float | str))
    }


def describe_code(model: nn.Module, state: Mapping[str, Any]) -> dict[str, str]:
    layers = [
        (type(layer).__name__.removeprefix("FSDP"), layer.extra_repr()) for layer in model.modules()
    ]
    facts = {"the layers": re.sub(r"0x[0-9a-f]+", "", ascii(layers))}
    for name, scheduler in _schedulers(state):
        for number, function in enumerate(getattr(scheduler, "lr_lambdas", ())):
            if isinstance(function, FunctionType):
                numbers = [c for c in function.__code__.co_consts if isinstance(c, int | float)]
                facts[f"function {number} of {name}"] = ascii([function.__code__.co_names, numbers])
    return {name: f"checksum {zlib.crc32(text.encode()):08x}" for name, text in facts.items()}


def _schedulers(parts: Mapping[str, Any]) -> Iterator[tuple[str, LRScheduler]]:
    for name, part in parts.items():
        if isinstance(part, LRScheduler):
            yield name, part
            inner = enumerate(getattr(part, "_schedulers", ()))
            yield from _schedulers({f"{name}[{number}]": each for number, each in inner})
