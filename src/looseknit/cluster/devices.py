"""Which device a worker computes on."""

import re

import torch

from looseknit.cluster.placement import find_placement
from looseknit.errors import UsageError


def choose_device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", name):
        raise UsageError(f'--device is "{name}". Give auto, cpu, cuda or cuda:N.')
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    placement, count = find_placement(), torch.cuda.device_count()
    index = placement.local_rank if placement else 0
    if ":" in name:
        index = int(name.removeprefix("cuda:"))
    elif count == 1:  # the scheduler may show each worker only its own
        index = 0
    if index >= count:
        raise UsageError(
            f"--device {name} needs GPU {index}, and torch sees {count} GPUs here. "
            "Use --device cpu, or one worker a GPU."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
