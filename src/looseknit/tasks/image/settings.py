"""The image task's options, and what a run remembers of its images. Imports no torch."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from looseknit.settings import Settings

ModelName = Literal["cnn", "resnet18", "resnet50"]
Augment = Literal["none", "shift", "shift-flip", "crop-flip"]


class ImageSettings(Settings):
    model: ModelName | None = None
    """Default: cnn up to 64 pixels, resnet18 above."""
    image_size: int | None = Field(None, ge=4, le=2048)
    """The side of the square that images are brought to. Default: their own, up to 224."""
    augment: Augment | None = None
    """Default: crop-flip above 64 pixels; below, shift-flip for colour and none for grey."""


class ImageSpec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: Literal["image"] = "image"
    model: ModelName
    classes: list[str]
    size: int = Field(ge=4, le=2048)
    augment: Augment
    mean: list[float]
    """For each channel, of pixels from 0 to 1. So is `std`."""
    std: list[float]
