"""A job's status, from its run folder or from its coordinator."""

import contextlib
import json
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from looseknit.cluster.addresses import coordinator_address, split_address
from looseknit.cluster.control.coordinator import Coordinator, CoordinatorError
from looseknit.cluster.control.pulse import (
    FINISHED,
    PULSE_KEY,
    RUNNING,
    STOPPED,
    TRAINING,
    Pulse,
    Reading,
)
from looseknit.cluster.hub.invitation import Invitation
from looseknit.errors import UsageError
from looseknit.files.remote import is_remote
from looseknit.report.history import read_history
from looseknit.runs.folder import RunFolder
from looseknit.runs.lock import is_occupied

Status = dict[str, Any]
Source = Callable[[], Status]

IDLE, SILENT = "idle", "silent"
_REACHING_SECONDS = 5.0
_SILENT_SECONDS, _SILENT_REMOTE_SECONDS = 15.0, 150.0


def of_folder(run: str) -> Status:
    """A job writes its status there while it runs. At other times its logs have the last word."""
    out = RunFolder.at(run)
    if (out.path / "keys" / "hub.json").exists():
        raise UsageError(f"{run} is a hub's folder. Give --invite, with any of its invitations.")
    folder, remote = out.latest(), is_remote(out.path)
    is_running = not remote and is_occupied(out.path)
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        if is_running or remote:
            status = json.loads(folder.status.read_bytes())
            status["metrics"] = _latest(read_history(run).metrics)
            return _with_age(status, _SILENT_REMOTE_SECONDS if remote else _SILENT_SECONDS)
    history = read_history(run)
    state = RUNNING if is_running else FINISHED if history.finished else STOPPED
    last = {rank: readings[-1] for rank, readings in sorted(history.workers.items())}
    fates = {event.worker: event.what for event in history.events}
    fates = {} if is_running else {rank: how for rank, how in fates.items() if how != "joined"}
    usual = {RUNNING: TRAINING, FINISHED: FINISHED, STOPPED: f"last seen {TRAINING}"}[state]
    workers = [
        (
            rank,
            fates.get(rank, usual),
            Reading(int(r.get("step", 0)), loss=r.get("loss"), spread=r.get("distance")),
        )
        for rank, r in last.items()
    ]
    status = Pulse(state, workers).describe() | {"time": None, "age_seconds": None}
    return status | {"metrics": _latest(history.metrics)}


def _latest(metrics: list[dict[str, float]]) -> dict[str, float]:
    """Of each figure, since a line of training figures may follow that of a validation."""
    return {name: value for line in metrics for name, value in line.items()}


@contextlib.contextmanager
def of_hub(invitation: Invitation) -> Iterator[Source]:
    from looseknit.cluster.control.nats import NatsCoordinator

    with contextlib.closing(NatsCoordinator(invitation, _REACHING_SECONDS)) as hub:
        yield lambda: _of_coordinator(hub)


@contextlib.contextmanager
def of_store(address: str) -> Iterator[Source]:
    host, port = split_address(address, "--coordinator")
    try:
        socket.create_connection(
            (host := coordinator_address(host), port), _REACHING_SECONDS
        ).close()
    except OSError as error:
        raise CoordinatorError(
            f"No coordinator answers at {address}: {error.strerror or error}. It is there only "
            "while its job runs."
        ) from None
    from looseknit.cluster.control.torch_store import TorchStoreCoordinator, reach

    with contextlib.closing(TorchStoreCoordinator(reach(host, port, _REACHING_SECONDS))) as store:
        yield lambda: _of_coordinator(store)


def _of_coordinator(coordinator: Coordinator) -> Status:
    """On a thread, as a frozen coordinator may never answer."""
    texts: queue.SimpleQueue[str] = queue.SimpleQueue()

    def read() -> None:
        while time.monotonic() < deadline:
            with contextlib.suppress(CoordinatorError):
                return texts.put(coordinator.read(PULSE_KEY))
            time.sleep(0.2)

    deadline = time.monotonic() + 2 * _REACHING_SECONDS
    threading.Thread(target=read, daemon=True).start()
    try:
        text = texts.get(timeout=2 * _REACHING_SECONDS)
    except queue.Empty:
        raise CoordinatorError(
            "The coordinator has stopped answering. Its job may have ended."
        ) from None
    if text and not Pulse.decode(text):
        raise CoordinatorError("The job has another version of looseknit than this machine.")
    return _with_age((Pulse.decode(text) or Pulse(IDLE)).describe(), _SILENT_SECONDS)


def _with_age(status: Status, longest: float) -> Status:
    """By two machines' clocks, which are usually within a second of each other."""
    age = round(max(time.time() - status["time"], 0.0), 1)
    is_silent = age > longest and status["state"] not in (FINISHED, STOPPED)
    return status | {"age_seconds": age, "state": SILENT if is_silent else status["state"]}
