"""A GRU as NumPy arrays. With a model for each class, the class is their first axis."""

import math
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from looseknit.errors import UsageError
from looseknit.files.paths import reading, replacing
from looseknit.tasks.tracks.settings import TrackSpec

_ARRAYS = "DEUWVbc"
_FACTS = ("scale", "classes", "observe", "horizon")
_MOST_BYTES = 1 << 30

Weights = dict[str, Tensor]


def write_npz(path: Path, spec: TrackSpec, weights: Weights) -> None:
    if spec.model not in ("naive", "pooling"):
        raise UsageError(f"--to npz is for --model naive or pooling, and this is {spec.model}.")
    count = len(spec.classes) if spec.per_class else 1
    arrays: dict[str, Any] = {name: np.array(getattr(spec, name)) for name in _FACTS}
    for name in _ARRAYS:
        each = [weights.get(f"networks.{n}.{name}", torch.zeros(0, 0)) for n in range(count)]
        arrays[name] = (torch.stack(each) if spec.per_class else each[0]).cpu().numpy()
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)


def read_npz(path: Path) -> tuple[dict[str, Any], Weights]:
    """What the arrays say of a `TrackSpec`, and the model's weights."""
    try:
        arrays = _load(path)
        facts = {name: arrays[name].tolist() for name in _FACTS if name in arrays}
        pools, per_class = arrays.get("D", np.zeros(0)).size > 0, arrays["c"].ndim == 2
        hidden = arrays["W"].shape[-1]
        facts = {"classes": [], "hidden": hidden, "embedding": arrays["E"].shape[-2]} | facts
        facts |= {"model": "pooling" if pools else "naive", "per_class": per_class}
        if pools:
            facts["grid"] = math.isqrt(arrays["D"].shape[-1] // hidden)
        return facts, {
            f"networks.{n}.{name}": torch.from_numpy(array.astype(np.float32))
            for name in _ARRAYS[not pools :]
            for n, array in enumerate(arrays[name] if per_class else [arrays[name]])
        }
    except UsageError:
        raise
    except (LookupError, ValueError, TypeError, ArithmeticError, MemoryError):
        raise UsageError(
            f"{path} is not an .npz of the numeric arrays D, E, U, W, V, b, c."
        ) from None


def _load(path: Path) -> dict[str, Any]:
    with reading(path) as file, zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > _MOST_BYTES:
            raise UsageError(f"{path} holds over 1 GB, too much for a GRU.")
        file.seek(0)
        with np.load(file, allow_pickle=False) as arrays:
            return {name: arrays[name] for name in arrays if name in (*_ARRAYS, *_FACTS)}
