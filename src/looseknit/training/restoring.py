"""A task's model with a run's weights: those that it finished with, or its last checkpoint's."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from looseknit.errors import UsageError
from looseknit.replica.checks import checksum
from looseknit.runs.folder import RunFolder
from looseknit.tasks.task import FullTask
from looseknit.tasks.weights import read_weights
from looseknit.training.saved_model import SavedModel, has_model, last_checkpoint
from looseknit.training.settings import LoopSettings


def restore_model(folder: RunFolder, task: FullTask) -> nn.Module:
    if has_model(folder):
        source, state, model = folder.model, read_weights(folder), task.build_model()
    else:
        with last_checkpoint(folder) as saved:
            model = _first_model(folder, task) if saved.frozen else task.build_model()
            source, state = folder.checkpoints, _state_from(saved, model, folder)
    try:
        model.load_state_dict(state)
    except RuntimeError:
        raise UsageError(f"{source} is damaged, or is another run's.") from None
    return model


def _first_model(folder: RunFolder, task: FullTask) -> nn.Module:
    """Made as training made it, for the frozen weights, which no checkpoint holds."""
    seed = folder.read_config()["command"].get("seed", LoopSettings().seed)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return task.first_model()
    except UsageError as error:
        raise UsageError(
            f"{folder.path} has not finished, so its frozen weights must come from where training "
            f"got them. {error}"
        ) from None


def _state_from(saved: SavedModel, model: nn.Module, folder: RunFolder) -> dict[str, Any]:
    """Read into the model's own tensors, so that there is no second copy."""
    own, tied = model.state_dict(keep_vars=True), defaultdict(list)
    for key, value in own.items():
        tied[id(value)].append(key)
    left, state = set(saved.keys()), saved.extra_states()
    for keys in tied.values():
        value = own[keys[0]]
        if held := [key for key in keys if key in left]:
            state |= dict.fromkeys(keys, saved.read(held[0], into=value))
        elif marks := [saved.frozen[key] for key in keys if key in saved.frozen]:
            if checksum([value]) != marks[0]:
                raise UsageError(
                    f"The frozen weight {keys[0]} is not the one that {folder.path} trained with, "
                    "and its checkpoints hold none. Restore the model that the run began from."
                )
            state |= dict.fromkeys(keys, value)
    return state | dict.fromkeys(left - own.keys())  # for `load_state_dict` to refuse
