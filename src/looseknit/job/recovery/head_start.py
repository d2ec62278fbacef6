"""Founders whose scripts have loaded checkpoints of their own go on from the latest of them."""

from collections.abc import Callable, Mapping
from typing import IO, Any

from looseknit.cluster.file_transfer import receive_file, send_file
from looseknit.files.spool import spooling
from looseknit.job.recovery.snapshot import load_training_state, open_snapshot, snapshot_of
from looseknit.job.worker import Worker

_LINK = "head start"
MixerState = Mapping[str, Any] | None


def catch_up(worker: Worker, steps: Mapping[int, int]) -> None:
    """Every founder calls it, with the step of each. Only those behind are sent anything."""
    group, furthest = worker.group, max(steps, key=steps.__getitem__)
    behind = [other for other, step in steps.items() if step < steps[furthest]]
    if group.id == furthest:
        for other in behind:
            send_file(group, other, _LINK, _set_aside(worker))
    elif group.id in behind:
        with receive_file(group, furthest, _LINK) as file:
            _take_up(worker, file)


def unless_older(worker: Worker, restore: Callable[[], MixerState]) -> MixerState:
    """Resume from the run folder, unless the scripts had come further than its checkpoint."""
    reached, run_has_work = worker.position.steps, bool(worker.setup.run)
    if not (reached and run_has_work):
        return restore()
    with _set_aside(worker) as file:
        mixer_state = restore()
        if worker.position.number >= reached:
            return mixer_state
        _take_up(worker, file)
        worker.random_states = None
    return None


def _set_aside(worker: Worker) -> IO[bytes]:
    with snapshot_of(worker, with_mixer=False) as data, spooling() as file:
        assert data is not None  # only the trainers load their own, and they have no replicas
        file.writelines(data())
    return file


def _take_up(worker: Worker, file: IO[bytes]) -> None:
    snapshot = open_snapshot(file, "The furthest worker's state")
    worker.replica.load_parameters(snapshot["parameters"])
    load_training_state(worker, snapshot)
