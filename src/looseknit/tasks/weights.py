"""A finished run's weights."""

import safetensors
import safetensors.torch
from torch import Tensor

from looseknit.errors import UsageError
from looseknit.files.paths import reading
from looseknit.runs.folder import RunFolder


def read_weights(folder: RunFolder) -> dict[str, Tensor]:
    folder.require_model()
    try:
        with reading(folder.model) as file:
            return safetensors.torch.load(file.read())
    except safetensors.SafetensorError:
        raise UsageError(f"{folder.model} is damaged.") from None
