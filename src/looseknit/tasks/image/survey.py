"""Choosing what the user left open, from a sample of the training images."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np
from PIL import Image

from looseknit.errors import UsageError, require_extra, unknown_name
from looseknit.tasks.classes import in_order
from looseknit.tasks.image import tones
from looseknit.tasks.image.decoding import Picture
from looseknit.tasks.image.settings import Depth, ImageSettings, ImageSpec, ModelName, is_pretrained
from looseknit.tasks.image.sources import Pictures
from looseknit.tasks.task import Begun

_SAMPLE = 256
_SMALL, _LARGEST = 64, 224
_THUMBNAIL = 32
_ANY_PIXELS = [np.full(3, 64), np.full(3, 191)]
"""For a server that has no images to look at."""


def find_classes(sources: Sequence[Pictures]) -> list[str]:
    classes = in_order(label for source in sources for label in source.labels or ())
    if len(classes) < 2:
        raise UsageError(
            f'{sources[0].origin} has only the class "{classes[0]}". '
            "Give the folder that directly holds the class folders, or train/ and val/."
        )
    return classes


def survey(
    sources: Sequence[Pictures], settings: ImageSettings, classes: list[str], begun: Begun
) -> ImageSpec:
    own = _of_pretrained(settings.model or "") if is_pretrained(settings.model) else {}
    sides, grey, thumbnails, peaks = [], bool(sources), [], []
    for source in sources:
        for index in np.linspace(0, len(source) - 1, min(_SAMPLE, len(source)), dtype=int).tolist():
            picture = source.open(index)
            grey &= tones.is_grey(picture)
            thumbnails.append(_thumbnail(picture))
            if isinstance(picture, np.ndarray):
                sides.append(min(picture.shape[:2]))
                peaks.append((tones.depth_of(picture), tones.peak_of(picture, source.name(index))))
            else:
                sides.append(min(picture.size))

    size = (
        settings.image_size
        or own.get("size")
        or min(max(statistics.median_low(sides), 4), _LARGEST)
    )
    model = settings.model or ("cnn" if size <= _SMALL else "resnet18")
    channels = 1 if grey and model == "cnn" else 3  # the ResNets keep torchvision's shapes
    levels: dict[Depth, float] | None = tones.white_levels(peaks)
    if settings.white_level:
        levels = dict.fromkeys(get_args(Depth), settings.white_level)
    if begun and "white_levels" not in begun:
        levels = None
    seen = [np.dstack([*map(np.asarray, tones.bands_of(one, 3, levels))]) for one in thumbnails]
    pixels = np.stack(seen or _ANY_PIXELS).reshape(-1, 3)[:, :channels].astype(float) / 255
    # Deep images may use a sliver of their range, as a thermal camera's do.
    digits, least_std = (8, 1e-5) if peaks and levels else (4, 0.01)
    chosen = dict(
        model=model,
        classes=classes,
        augment=settings.augment or (begun or {}).get("augment", "none"),
        mean=pixels.mean(axis=0).round(digits).tolist(),
        std=pixels.std(axis=0).clip(min=least_std).round(digits).tolist(),
        white_levels=levels,
    )
    return ImageSpec.model_validate(chosen | own | {"size": size})


def _of_pretrained(name: str) -> dict[str, Any]:
    if "/" not in name and not Path(name).is_dir():
        raise unknown_name(
            "model", name, [*get_args(ModelName), "a folder", "OWNER/NAME on the hub"]
        )
    require_extra("text", "transformers")
    from looseknit.tasks.image import pretrained

    return pretrained.fetch(name) | {"model": "pretrained"}


def _thumbnail(picture: Picture) -> Picture:
    """Pixels at even distances, unblended."""
    if isinstance(picture, Image.Image):
        return picture.resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.NEAREST)
    shares = (np.arange(_THUMBNAIL) + 0.5) / _THUMBNAIL
    return picture[np.ix_(*((shares * side).astype(int) for side in picture.shape[:2]))]
