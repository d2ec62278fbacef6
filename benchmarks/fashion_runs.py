"""Runs `fashion_loop.py` on four workers over a given link."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from together import run_workers

WORKERS = 4
STEPS_AN_EPOCH = 469
SEEDS = (0, 1, 2)
DELAYED = "100 Mbit/s, 40 ms"


@dataclass(frozen=True)
class Link:
    mbit: int | None
    """None is loopback."""
    delay_ms: int = 0


LINKS = {
    "100 Mbit/s": Link(100),
    "1 Gbit/s": Link(1000),
    "loopback": Link(None),
    DELAYED: Link(100, 40),
}


def step_ms(data: Path, method: str, link: str, *options: str) -> float:
    """From a short run: shorter still where every step sends the whole model slowly."""
    heavy = method in ("ddp", "allreduce", "sgp", "osgp", "dpsgd")
    slow = link == DELAYED or (heavy and LINKS[link].mbit == 100)
    return run(data, method, link, 20 if slow else 105, *options)["step_ms"]


def run(data: Path, method: str, link_name: str, steps: int, *options: str) -> dict[str, float]:
    """The loop's result, with `megabytes` that one worker sent where there is a wire to count."""
    script = [str(Path(__file__).with_name("fashion_loop.py")), str(data), method, *options]
    link = LINKS[link_name]
    result = run_workers([*script, f"--steps={steps}"], WORKERS, link.mbit, link.delay_ms)
    result = {"steps": steps} | result
    print(method, link_name, *options, json.dumps(result), file=sys.stderr, flush=True)
    return result
