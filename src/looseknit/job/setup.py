"""What a run was set up with. Each checkpoint holds it, and a script that resumes must match it.

A checkpoint's rates replace the script's, so a change to those would otherwise be ignored.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from looseknit.job.fingerprint import Fingerprint


@dataclass
class Setup:
    run: str = ""
    """The id of its folder."""
    workers: int = 0
    rates: dict[str, str] = field(default_factory=dict)
    """The optimizer's and the schedulers' settings before the first step."""
    loaders: list[Fingerprint] = field(default_factory=list)
    """Those that the script made before it began to train."""


def describe_schedules(state: Mapping[str, Any]) -> dict[str, str]:
    schedulers = {name: vars(part) for name, part in state.items() if isinstance(part, LRScheduler)}
    return {
        f"{key} of {name}": str(value)
        for name, attributes in schedulers.items()
        for key, value in attributes.items()
        if not key.startswith("_") and (isinstance(value, int | float | str) or key == "milestones")
    }
