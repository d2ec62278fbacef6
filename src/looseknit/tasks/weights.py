"""A finished run's weights."""

import io

import safetensors
import safetensors.torch
from torch import Tensor

from looseknit.errors import UsageError
from looseknit.files.paths import reading
from looseknit.runs.folder import RunFolder


def read_weights(folder: RunFolder) -> dict[str, Tensor]:
    folder.require_model()
    with reading(folder.model) as file:
        data = file.read()
    folder.require_whole(io.BytesIO(data))
    try:
        return safetensors.torch.load(data)
    except safetensors.SafetensorError:
        raise UsageError(f"{folder.model} is damaged.") from None
