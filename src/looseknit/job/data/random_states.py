"""The global random generators of Python, NumPy and torch."""

import random
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def random_states(device: torch.device = CPU) -> dict[str, Any]:
    states = {"python": random.getstate(), "numpy": np.random.get_state()}
    on_gpu = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    return states | {"torch": torch.get_rng_state()} | on_gpu


def set_random_states(states: dict[str, Any], device: torch.device = CPU) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"], device)


def fresh_random_states(steps: int, device: torch.device = CPU) -> dict[str, Any]:
    """For a loop that goes on without states of its own, whose seeds would repeat its first draws.

    They follow from those seeds, so workers that were seeded alike stay alike.
    """
    before = random_states(device)
    random.seed(f"{random.random()} {steps}")
    np.random.seed([np.random.randint(1 << 31), steps])
    seed = int(torch.randint(1 << 31, ())) + steps
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    fresh = random_states(device)
    set_random_states(before, device)
    return fresh
