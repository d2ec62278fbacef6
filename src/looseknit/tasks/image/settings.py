"""The image task's options, and what a run remembers of its images. Imports no torch."""

from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat

from looseknit.settings import Settings

ModelName = Literal["cnn", "resnet18", "resnet50"]
Augment = Literal["none", "shift", "shift-flip", "crop-flip"]
Depth = Literal["integer", "float"]
"""Of pixels with over 8 bits."""


class ImageSettings(Settings):
    model: str | None = None
    """cnn, resnet18 or resnet50, from scratch; or a pretrained model's Hugging Face name or folder.
    Default: cnn up to 64 pixels, resnet18 above."""
    image_size: int | None = Field(None, ge=4, le=2048)
    """The side of the square that images are brought to. Default: their own, up to 224, or a
    pretrained model's."""
    augment: Augment | None = None
    """Random changes in training, for labels that no shift, flip or crop alters. Default: none."""
    white_level: float | None = Field(None, gt=0, lt=1e30)
    """The value that is white in images of over 8 bits, such as 4095. Default: by the images."""


def is_pretrained(model: str | None) -> bool:
    return model not in (None, *get_args(ModelName))


class PretrainedImages(Settings):
    architecture: dict[str, Any]
    """Transformers' config."""
    centre: float | None = Field(gt=0, le=1)
    """The share of the shorter side that the model sees. None if it sees the whole image."""
    resample: int = Field(ge=0, le=5)
    """Pillow's filter."""


class ImageSpec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: Literal["image"] = "image"
    model: ModelName | Literal["pretrained"]
    classes: list[str]
    size: int = Field(ge=4, le=2048)
    augment: Augment
    mean: list[float]
    """For each channel, of pixels from 0 to 1. So is `std`."""
    std: list[float]
    white_levels: dict[Depth, PositiveFloat] | None = None
    """For the depths that training had. The first release's runs have no such field."""
    pretrained: PretrainedImages | None = None
