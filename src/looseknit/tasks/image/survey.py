"""Choosing what the user left open, from a sample of the training images."""

import statistics
from collections.abc import Sequence

import numpy as np

from looseknit.errors import UsageError
from looseknit.tasks.classes import in_order
from looseknit.tasks.image.settings import Augment, ImageSettings, ImageSpec
from looseknit.tasks.image.sources import Pictures

_SAMPLE = 256
_SMALL, _LARGEST = 64, 224
_THUMBNAIL = (32, 32)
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


def survey(sources: Sequence[Pictures], settings: ImageSettings, classes: list[str]) -> ImageSpec:
    sides, grey, thumbnails = [], bool(sources), []
    for source in sources:
        for index in np.linspace(0, len(source) - 1, min(_SAMPLE, len(source)), dtype=int):
            picture = source.open(int(index))
            sides.append(min(picture.size))
            grey &= picture.mode == "L"
            thumbnails.append(np.asarray(picture.resize(_THUMBNAIL, resample=0).convert("RGB")))

    size = settings.image_size or min(max(statistics.median_low(sides), 4), _LARGEST)
    model = settings.model or ("cnn" if size <= _SMALL else "resnet18")
    augment: Augment = "crop-flip" if size > _SMALL else "none" if grey else "shift-flip"
    channels = 1 if grey and model == "cnn" else 3  # the ResNets keep torchvision's shapes
    pixels = np.stack(thumbnails or _ANY_PIXELS).reshape(-1, 3)[:, :channels] / 255
    return ImageSpec(
        model=model,
        classes=classes,
        size=size,
        augment=settings.augment or augment,
        mean=pixels.mean(axis=0).round(4).tolist(),
        std=pixels.std(axis=0).clip(min=0.01).round(4).tolist(),
    )
