"""How many processes feed a worker's device."""

from typing import Any

import torch

from looseknit.tasks.task import Examples
from looseknit.training.settings import MachineSettings

_MOST_LOADER_WORKERS = 8


def loader_options(
    examples: Examples, machine: MachineSettings, device: torch.device
) -> dict[str, Any]:
    workers = machine.loader_workers
    if workers is None:
        workers = min(torch.get_num_threads(), _MOST_LOADER_WORKERS) if examples.streamed else 0
    return {
        "num_workers": workers,
        "persistent_workers": workers > 0,
        "pin_memory": device.type == "cuda",
    }
