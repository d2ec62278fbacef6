"""Pictures as the tensors that a model takes."""

import bisect
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from looseknit.errors import UsageError
from looseknit.tasks.classes import in_brief
from looseknit.tasks.image import tones, transforms
from looseknit.tasks.image.settings import ImageSpec
from looseknit.tasks.image.sources import Pictures
from looseknit.tasks.image.transforms import Pixels

_MOST_KEPT_BYTES = 256 << 20


class ImageExamples:
    """A small set keeps its pixels once it has read them. A large one streams from its files."""

    def __init__(self, sources: Sequence[Pictures], spec: ImageSpec, training: bool) -> None:
        self.source = ", ".join(source.origin for source in sources)
        self._sources, self._spec = sources, spec
        self._augment = spec.augment if training else "none"
        self._starts = [0, *itertools.accumulate(map(len, sources))]
        self.targets = np.concatenate([_targets(source, spec) for source in sources])
        mean, std = np.array([spec.mean, spec.std], np.float32)[..., None, None]
        self._scale, self._offset = np.float32(1 / 255) / std, mean / std
        pixel_bytes = len(spec.mean) * (4 if spec.white_levels else 1)
        fits = len(self) * spec.size**2 * pixel_bytes <= _MOST_KEPT_BYTES
        self.streamed = not fits or self._augment == "crop-flip"
        self._kept: dict[int, Pixels] = {}

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        pixels = self._kept.get(index)
        if pixels is None:
            pixels = self._read(index)
            if not self.streamed:
                self._kept[index] = pixels
        if "shift" in self._augment:
            pixels = transforms.shift(pixels)
        if "flip" in self._augment:
            pixels = transforms.flip(pixels)
        planes = np.ascontiguousarray(pixels.transpose(2, 0, 1), dtype=np.float32)
        return torch.from_numpy(planes * self._scale - self._offset), int(self.targets[index])

    def name(self, index: int) -> str:
        source, place = self._locate(index)
        return source.name(place)

    def _read(self, index: int) -> Pixels:
        source, place = self._locate(index)
        picture, spec = source.open(place), self._spec
        if isinstance(picture, np.ndarray):
            usual = spec.mean[0] + spec.std[0]
            tones.require_known_range(picture, source.name(place), spec.white_levels, usual)
        bands = tones.bands_of(picture, len(spec.mean), spec.white_levels)
        box, own = self._box(*bands[0].size), spec.pretrained
        return transforms.square(bands, box, spec.size, *([own.resample] if own else []))

    def _box(self, width: int, height: int) -> transforms.Box:
        if self._augment == "crop-flip":
            return transforms.random_crop(width, height)
        if (own := self._spec.pretrained) and own.centre:
            return transforms.centre_crop(width, height, own.centre)
        if self._spec.augment == "crop-flip":  # a model that learnt from crops is tested on one
            return transforms.centre_crop(width, height)
        return transforms.whole(width, height)

    def _locate(self, index: int) -> tuple[Pictures, int]:
        which = bisect.bisect_right(self._starts, index) - 1
        return self._sources[which], index - self._starts[which]


def _targets(source: Pictures, spec: ImageSpec) -> list[int]:
    if source.labels is None:
        return [-1] * len(source)
    numbers = {name: number for number, name in enumerate(spec.classes)}
    if unknown := sorted(set(source.labels) - set(numbers)):
        raise UsageError(
            f'{source.origin} has the class "{unknown[0]}", which the training data has not '
            f"({in_brief(spec.classes)}). Rename or remove it."
        )
    return [numbers[label] for label in source.labels]
