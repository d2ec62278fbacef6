"""What a run folder says of its run so far."""

import contextlib
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from looseknit.errors import UsageError
from looseknit.files.paths import reading
from looseknit.redaction import without_secrets
from looseknit.runs.folder import RunFolder

Figures = dict[str, float]

_COUNTERS = ("computing", "waiting", "sent")
_PAUSE_SECONDS = 1.0


class Event(NamedTuple):
    seconds: float
    worker: int | None
    what: str


@dataclass
class History:
    """`seconds` is from the start of training, without the time between a stop and a resume."""

    name: str
    task: str
    strategy: str
    finished: bool
    kept_epoch: int | None
    """If early stopping chose the model."""
    metrics: list[Figures] = field(default_factory=list)
    workers: dict[int, list[Figures]] = field(default_factory=dict)
    """By rank. The counters go on from one of a rank's processes to the next."""
    events: list[Event] = field(default_factory=list)


def read_history(name: str) -> History:
    folder = RunFolder.at(name).latest()
    config, finished = folder.read_config(), folder.is_finished()
    command, summary = config["command"], folder.read_summary() if finished else {}
    how = "federated" if "fed" in command else summary.get("strategy", command.get("strategy", ""))
    task = str(config["task"].get("name", "your own loop"))
    history = History(
        without_secrets(name),
        task,
        str(how),
        finished,
        summary.get("epoch") if task == "fm" else None,
    )
    try:
        clock = _read_activity(history, without_secrets(_lines_of(folder.activity)))
        for line in _lines_of(folder.metrics):
            figures = {
                k: v for k, v in line.items() if type(v) in (int, float) and math.isfinite(v)
            }
            if "steps" in command:  # the job's epochs are then only stretches of steps
                figures.pop("epoch", None)
            if clock.starts and "time" in figures:
                figures["seconds"] = clock.seconds(figures["time"])
            history.metrics.append(figures)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UsageError(f"The logs in {name} are damaged: {error}") from None
    return history


@dataclass
class _Clock:
    starts: list[tuple[float, float]] = field(default_factory=list)
    """Of each job: the time of day, and the run's seconds by then."""

    def seconds(self, time: float) -> float:
        began, before = max((s for s in self.starts if s[0] <= time), default=self.starts[0])
        return max(before + time - began, 0)


def _read_activity(history: History, lines: list[dict[str, Any]]) -> _Clock:
    clock, job, latest = _Clock(), None, 0.0
    processes: dict[int, tuple[str, Figures]] = {}  # each rank's, and what those before it counted
    for line in lines:
        if "event" in line:
            seconds = clock.seconds(line["time"]) if clock.starts else 0
            history.events.append(Event(seconds, int(line["worker"]), str(line["event"])))
            continue
        if line["job"] != job:
            if job:
                history.events.append(Event(latest := latest + _PAUSE_SECONDS, None, "resumed"))
            job = line["job"]
            clock.starts.append((line["time"], latest))
        latest = clock.seconds(line["time"])
        for key, entry in line["workers"].items():
            readings = history.workers.setdefault(rank := int(key), [])
            if processes.get(rank, ("", {}))[0] != entry["process"]:
                processes[rank] = entry["process"], readings[-1] if readings else {}
            counted = {name: entry[name] + processes[rank][1].get(name, 0) for name in _COUNTERS}
            if readings and any(counted[name] < readings[-1][name] for name in _COUNTERS):
                continue  # a new keeper's last news of the old one is older than what that wrote
            others = {
                name: float(entry[name]) for name in ("step", "distance", "loss") if name in entry
            }
            readings.append({"seconds": latest} | others | counted)
    return clock


def _lines_of(path: Path) -> list[dict[str, Any]]:
    """A line that a kill cut short, or that is being written, is passed over."""
    lines = []
    if path.exists():
        with reading(path) as file:
            for text in file:
                with contextlib.suppress(ValueError):
                    lines.append(json.loads(text))
    return lines
