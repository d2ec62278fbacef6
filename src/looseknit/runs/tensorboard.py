"""A run's metrics as a TensorBoard log. Needs no torch, so it serves every task."""

import io
import time
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

_AXES = ("round", "epoch", "step", "time")


def opening() -> bytes:
    return _records(Event(wall_time=time.time(), file_version="brain.Event:2"))


def scalars(metrics: dict[str, Any]) -> bytes:
    """By round, epoch or step. A START makes TensorBoard drop what a resumed run trains again."""
    step, now = int(metrics.get("round", metrics.get("epoch", metrics.get("step", 0)))), time.time()
    figures = (name for name in metrics if name not in _AXES)
    values = [Summary.Value(tag=name, simple_value=metrics[name]) for name in figures]
    return _records(
        Event(wall_time=now, step=step, session_log=SessionLog(status=SessionLog.START)),
        Event(wall_time=now, step=step, summary=Summary(value=values)),
    )


def _records(*events: Event) -> bytes:
    writer = RecordWriter(records := io.BytesIO())
    for event in events:
        writer.write(event.SerializeToString())
    return records.getvalue()
