"""A run's metrics as a TensorBoard log. Needs no torch, so it serves every task."""

import io
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from looseknit.files.paths import append, explained

_AXES = ("round", "epoch", "step", "time")


def add_scalars(path: Path, metrics: dict[str, Any]) -> None:
    """By epoch or round. A START makes TensorBoard drop what a resumed run trains again."""
    step, now = int(metrics.get("round", metrics.get("epoch", 0))), time.time()
    figures = (name for name in metrics if name not in _AXES)
    values = [Summary.Value(tag=name, simple_value=metrics[name]) for name in figures]
    events = [] if path.exists() else [Event(wall_time=now, file_version="brain.Event:2")]
    events.append(Event(wall_time=now, step=step, session_log=SessionLog(status=SessionLog.START)))
    events.append(Event(wall_time=now, step=step, summary=Summary(value=values)))
    writer = RecordWriter(records := io.BytesIO())
    for event in events:
        writer.write(event.SerializeToString())
    with explained(path.parent, "written"):
        path.parent.mkdir(exist_ok=True)
    append(path, records.getvalue())
