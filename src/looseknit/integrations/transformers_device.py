"""One device for each worker, and no process group.

`TrainingArguments` opens a group as it is made, and waits there for every rank. A worker that joins
or returns would wait in vain, and one that comes through a hub has nobody to call.
"""

import functools
from typing import Any

import torch
from transformers import Trainer, TrainingArguments

from looseknit.cluster.placement import find_placement
from looseknit.integrations.accelerate import state_without_group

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
    state = args.distributed_state = state_without_group(placement, args.use_cpu)
    state.lacks_group = True
    args._n_gpu = int(state.device.type != "cpu")
    return state.device
