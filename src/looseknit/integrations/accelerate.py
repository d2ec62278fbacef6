"""Accelerate's `Accelerator`, for one worker of a job."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from looseknit.cluster.placement import Placement, find_placement
from looseknit.errors import require_extra
from looseknit.job import Job, distribute

require_extra("transformers", "accelerate")

import accelerate  # noqa: E402
from accelerate.state import AcceleratorState, PartialState  # noqa: E402

__all__ = ["Accelerator"]

_READ_BY_ACCELERATE = ("LOCAL_RANK", "WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE")


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Use it in place of Accelerate's own, with the same arguments, and then call `distribute`.

    It takes this worker's device, and acts as if alone: no process group, DDP or shared data.
    Accelerate's own would wait for every rank, in vain for a worker that joins or returns.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        if placement := find_placement():
            state_without_group(placement, cpu=options.get("cpu", False))
        with _hidden(_READ_BY_ACCELERATE):
            super().__init__(*arguments, **options)

    def distribute(self, *arguments: Any, **options: Any) -> AbstractContextManager[Job]:
        """As `looseknit.distribute`, and it also saves this accelerator's loss scale."""
        if self.scaler is not None:
            options["state"] = {"scaler": self.scaler, **(options.get("state") or {})}
        return distribute(*arguments, **options)


def state_without_group(placement: Placement, cpu: bool) -> Any:
    AcceleratorState._reset_state(reset_partial_state=True)
    with _hidden(_READ_BY_ACCELERATE):
        state = PartialState(cpu=cpu)
    state.process_index, state.local_process_index = placement.rank, placement.local_rank
    if state.device.type not in ("cpu", "mps"):
        devices = torch.get_device_module(state.device.type)
        if state.device.index is None:
            index = placement.local_rank % devices.device_count()
            state.device = torch.device(state.device.type, index)
        devices.set_device(state.device)
    return state


@contextmanager
def _hidden(names: tuple[str, ...]) -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)
