"""A run's model as one safetensors file, for `model.load_state_dict(load_file(FILE))`."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from looseknit.files.paths import replacing
from looseknit.replica.fragments import dense_parts
from looseknit.replica.tensor_file import serialize
from looseknit.runs.folder import RunFolder
from looseknit.runs.model_file import write_model
from looseknit.tasks.weights import read_weights
from looseknit.training.saved_model import has_model, last_checkpoint, plain_name

log = logging.getLogger(__name__)


def export_without_model(folder: RunFolder, out: Path) -> None:
    """From the folder alone, as only the user's code can build their model."""
    if has_model(folder):
        return write_state_dict({plain_name(k): t for k, t in read_weights(folder).items()}, out)
    with last_checkpoint(folder) as saved:
        write_state_dict(saved.tensors() | saved.extra_states(), out)
    if saved.frozen:
        log.warning(
            "Checkpoints hold no frozen weights, so the file lacks %s. Build the model with those "
            "as training did, and load the file with strict=False.",
            _in_brief(list(saved.frozen)),
        )
    if not saved.knows_ties:
        log.warning(
            "This checkpoint has tied weights under their first name only. If the model has any, "
            "load the file with strict=False."
        )


def write_state_dict(state: Mapping[str, Any], out: Path) -> None:
    tensors, unfit = {}, []
    for key, value in state.items():
        if isinstance(value, Tensor) and value.layout == torch.strided:
            tensors[key] = value
            continue
        unfit.append(key)
        if isinstance(value, Tensor):
            tensors[f"{key}.indices"], tensors[f"{key}.values"] = dense_parts(value)
    with replacing(out) as draft, draft.open("wb") as file:
        write_model(file, serialize(tensors))
    if unfit:
        log.warning(
            "safetensors holds only dense tensors, so the file lacks %s. Load it with "
            "strict=False. A sparse tensor is there as NAME.indices and NAME.values.",
            _in_brief(unfit),
        )


def _in_brief(keys: Sequence[str]) -> str:
    return keys[0] + f" and {len(keys) - 1:,} more" * (len(keys) > 1)
