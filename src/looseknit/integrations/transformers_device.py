"""One device for each worker, and no process group.

`TrainingArguments` opens a group as it is made, and waits there for every rank. A worker that joins
or returns would wait in vain, and one that comes through a hub has nobody to call.
"""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.state import AcceleratorState, PartialState
from transformers import Trainer, TrainingArguments

from looseknit.cluster.placement import find_placement

_READ_BY_ACCELERATE = ("LOCAL_RANK", "WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_set_up_with_group = TrainingArguments._setup_devices.func
_create_accelerator = Trainer.create_accelerator_and_postprocess


def keep_out_of_groups() -> None:
    """From now on a group is opened only when the arguments reach a trainer that needs it."""
    setup = functools.cached_property(_set_up_devices)
    setup.__set_name__(TrainingArguments, "_setup_devices")
    TrainingArguments._setup_devices = setup
    Trainer.create_accelerator_and_postprocess = _place_and_create_accelerator


def _place_and_create_accelerator(trainer: Any) -> None:
    args = trainer.args
    if find_placement():
        if getattr(trainer, "gossips", False):
            args._setup_devices = _set_up_devices(args)  # they may be from before our import
        elif getattr(args.distributed_state, "lacks_group", False):
            args._setup_devices = _set_up_with_group(args)
    _create_accelerator(trainer)


def _set_up_devices(args: Any) -> torch.device:
    placement, config = find_placement(), args.accelerator_config
    if not placement or args.deepspeed or args.fsdp or getattr(config, "use_configured_state", 0):
        return _set_up_with_group(args)
    config.pop("use_configured_state")  # as Transformers does, since Accelerator does not take it
    AcceleratorState._reset_state(reset_partial_state=True)
    with _hidden(_READ_BY_ACCELERATE):
        state = args.distributed_state = PartialState(cpu=args.use_cpu)
    state.process_index, state.local_process_index = placement.rank, placement.local_rank
    state.lacks_group = True
    if state.device.type not in ("cpu", "mps"):
        devices = torch.get_device_module(state.device.type)
        if state.device.index is None:
            index = placement.local_rank % devices.device_count()
            state.device = torch.device(state.device.type, index)
        devices.set_device(state.device)
    args._n_gpu = int(state.device.type != "cpu")
    return state.device


@contextmanager
def _hidden(names: tuple[str, ...]) -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)
