"""Transformers' image classifiers, and how each wants its pixels."""

import inspect
from typing import Any, Self

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from looseknit.errors import UsageError
from looseknit.tasks import hugging_face
from looseknit.tasks.image import transforms
from looseknit.tasks.image.settings import ImageSpec, PretrainedImages

_FROM_SCRATCH = "cnn, resnet18 or resnet50"
_MOST_DIFFERENCE = 0.02  # on average, of white
_HEAD_SPEED = 60


class ImageClassifier(nn.Module):
    def __init__(self, transformer: Any) -> None:
        super().__init__()
        self.transformer = transformer
        # A ViT takes images of another size than its own only if it is told to.
        taken = inspect.signature(transformer.forward).parameters
        self._more = dict.fromkeys(taken.keys() & {"interpolate_pos_encoding"}, True)
        # At a rate that a new head can learn by, a few images would undo the pretraining.
        body = set(transformer.base_model.parameters())
        head = (name for name, weights in self.named_parameters() if weights not in body)
        self.rate_factors = dict.fromkeys(head, _HEAD_SPEED)

    def train(self, mode: bool = True) -> Self:
        """Batch norm keeps the statistics that the pretrained weights were learned with."""
        super().train(mode)
        for part in self.transformer.base_model.modules():
            if isinstance(part, nn.modules.batchnorm._BatchNorm):
                part.eval()
        return self

    def forward(self, pixels: Tensor) -> Tensor:
        return self.transformer(pixel_values=pixels, **self._more).logits


def fetch(name: str) -> dict[str, Any]:
    """The fields of an `ImageSpec` that are the model's own: a run then needs no processor."""
    with hugging_face.loading(name, _FROM_SCRATCH):
        # Reading timm's config in full would advise installing timm, which would not help.
        kind = transformers.PreTrainedConfig.get_config_dict(name)[0].get("model_type")
        if kind == "timm_wrapper":
            raise UsageError(
                f"--model {name} needs timm, which looseknit does not run. Give one of "
                "Transformers' own models, such as microsoft/resnet-18 or facebook/dinov2-small."
            )
        architecture = hugging_face.fetch_architecture(name)
        config = hugging_face.config_of(architecture)
    if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise UsageError(
            f"--model {name} is not one of Transformers' own image classifiers. "
            "Give one, such as microsoft/resnet-18."
        )
    probe = _slopes()
    with hugging_face.loading(name, _FROM_SCRATCH):
        processor = transformers.AutoImageProcessor.from_pretrained(
            name, trust_remote_code=False, backend="pil"
        )
        theirs = processor(probe, return_tensors="np")["pixel_values"][0].transpose(1, 2, 0)
        told, size = processor.to_dict(), len(theirs)
        white = 255 * (told["rescale_factor"] if told.get("do_rescale") else 1)
        mean, std = (
            np.broadcast_to(told[key] if told.get("do_normalize") else otherwise, 3) / white
            for key, otherwise in (("image_mean", 0), ("image_std", 1))
        )
        own = PretrainedImages(
            architecture=architecture, centre=_centre(told, size), resample=told.get("resample", 2)
        )
    box = transforms.centre_crop(*probe.size, own.centre) if own.centre else (0, 0, *probe.size)
    ours = transforms.square([probe], box, size, own.resample) / 255
    if ours.shape != theirs.shape or abs(ours - (theirs * std + mean)).mean() > _MOST_DIFFERENCE:
        raise UsageError(
            f"--model {name} prepares its images otherwise than by resizing, cropping and "
            "normalising a square. Give another, such as microsoft/resnet-18."
        )
    return dict(size=size, mean=mean.round(8).tolist(), std=std.round(8).tolist(), pretrained=own)


def build(spec: ImageSpec, weights: str | None = None) -> ImageClassifier:
    """With the `weights` of that name or folder, under a new head."""
    assert spec.pretrained
    architecture, kind = spec.pretrained.architecture, transformers.AutoModelForImageClassification
    with hugging_face.loading(weights or str(architecture.get("model_type")), _FROM_SCRATCH):
        model = ImageClassifier(
            hugging_face.classifier(kind, architecture, len(spec.classes), weights)
        )
    for name, part in model.named_modules():
        is_new = isinstance(part, nn.Linear) and f"{name}.weight" in model.rate_factors
        if is_new and part.out_features == len(spec.classes):
            nn.init.zeros_(part.get_parameter("weight"))  # random guesses would mislead the body
    try:
        with torch.no_grad():
            model.eval()(torch.zeros(1, 3, spec.size, spec.size))
    except (ValueError, RuntimeError):
        raise UsageError(
            f"This model cannot take colour images of {spec.size} pixels. Leave --image-size out."
        ) from None
    return model.train()


def _centre(told: dict[str, Any], size: int) -> float | None:
    if "crop_pct" in told:  # ConvNeXt's processor, which ResNets use too
        return told["crop_pct"] if size < 384 else None
    shortest = told["size"].get("shortest_edge")
    return min(size / shortest, 1.0) if shortest and told.get("do_center_crop") else None


def _slopes() -> Image.Image:
    """An oblong picture whose colours show where each pixel came from."""
    down, across = np.mgrid[0:255:300j, 0:255:400j]
    return Image.fromarray(np.dstack([across, down, 255 - across]).astype(np.uint8))
