"""Whole processes, timed, with their peak memory."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

LOOSEKNIT = [sys.executable, "-m", "looseknit"]

# A child's peak starts from its parent's size, so the parent must be small.
_WATCHER = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    """The peak of the largest process."""


def measure(*commands: Sequence[object]) -> Cost:
    """Runs them all at once."""
    environment = {"USER": "benchmark"} | os.environ  # xLearn aborts without it
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment)
    os.sync()  # or one program would wait for the disk to take another's files
    began = time.perf_counter()
    jobs = [
        subprocess.Popen([sys.executable, "-S", "-c", _WATCHER, *map(str, command)], **pipes)
        for command in commands
    ]
    outputs = [job.communicate(timeout=3600) for job in jobs]
    seconds = time.perf_counter() - began
    if any(job.returncode for job in jobs):
        raise RuntimeError("\n".join(errors for _, errors in outputs))
    return Cost(seconds, max(int(peak) for peak, _ in outputs) * 1024 / 1e6)


def medians(runs: dict[object, Callable[[], Sequence[float]]], repeats: int = 3) -> dict:
    """Of each run's figures. The runs take turns, so a slow minute falls on all of them."""
    rounds = [{name: run() for name, run in runs.items()} for _ in range(repeats)]
    return {
        name: [statistics.median(values) for values in zip(*(r[name] for r in rounds), strict=True)]
        for name in runs
    }
