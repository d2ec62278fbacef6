"""Image classification as a `Task`."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from looseknit.errors import UsageError, require_extra
from looseknit.files.paths import locate
from looseknit.files.splits import require_unseen
from looseknit.tasks.classes import in_brief, read_classes
from looseknit.tasks.defaults import FOR_A_PRETRAINED_IMAGE_MODEL
from looseknit.tasks.image import splits
from looseknit.tasks.image.cnn import small_cnn
from looseknit.tasks.image.examples import ImageExamples
from looseknit.tasks.image.resnet import resnet18, resnet50
from looseknit.tasks.image.settings import ImageSettings, ImageSpec, is_pretrained
from looseknit.tasks.image.sources import picture_of
from looseknit.tasks.image.survey import find_classes, survey
from looseknit.tasks.task import Begun, Examples, FullTask, Prepared, predicted_classes

log = logging.getLogger(__name__)

_TRANSFORMER_RATE, _CONVOLUTION_RATE = 2e-5, 5e-5


def prepare(
    data: Sequence[str], val: Sequence[str], settings: ImageSettings, begun: Begun = None
) -> Prepared:
    train = splits.to_train(data)
    held_out = splits.to_score(val) if val else splits.held_out(data)
    require_unseen(*([locate(source.origin) for source in part] for part in (train, held_out)))
    spec = survey(train, settings, find_classes(train), begun)
    log.info("%d classes: %s.", len(spec.classes), in_brief(spec.classes))
    return Prepared(
        ImageTask(spec, settings.model),
        ImageExamples(train, spec, training=True),
        ImageExamples(held_out or train, spec, training=False),
        held_out=bool(held_out),
        checksums=[source.checksum() for source in train],
    )


def create_image_task(
    settings: ImageSettings,
    labels: str | None,
    public: Sequence[str],
    private: Sequence[str],
    begun: Begun,
) -> "ImageTask":
    seen, unseen = splits.sample(public), splits.sample(private)
    has_size = settings.image_size or is_pretrained(settings.model)
    if not seen + unseen and not (labels and has_size):
        raise UsageError("Give the server --val or DATA, or else --labels and --image-size.")
    classes = read_classes(labels).names if labels else find_classes(seen + unseen)
    log.info("%d classes: %s.", len(classes), in_brief(classes))
    # Given its size, a simulated server does as a real one would with no images.
    sources = seen or ([] if has_size else unseen)
    return ImageTask(survey(sources, settings, classes, begun), settings.model)


@dataclass(frozen=True)
class ImageTask(FullTask):
    spec: ImageSpec
    origin: str | None = None
    """Where a new run finds the weights of a pretrained model."""

    def describe(self) -> dict[str, Any]:
        absent = {name for name, value in self.spec if value is None}
        return self.spec.model_dump(mode="json", exclude=absent)

    def defaults(self) -> dict[str, Any]:
        if not self.spec.pretrained:
            return {}
        is_transformer = {"num_attention_heads", "num_heads"} & {*self.spec.pretrained.architecture}
        rate = _TRANSFORMER_RATE if is_transformer else _CONVOLUTION_RATE
        return FOR_A_PRETRAINED_IMAGE_MODEL | dict(lr=rate)

    def first_model(self) -> nn.Module:
        return self.build_model(self.origin)

    def build_model(self, weights: str | None = None) -> nn.Module:
        if self.spec.pretrained:
            require_extra("text", "transformers")
            from looseknit.tasks.image import pretrained

            return pretrained.build(self.spec, weights)
        classes = len(self.spec.classes)
        if self.spec.model == "cnn":
            model = small_cnn(len(self.spec.mean), self.spec.size, classes)
        else:
            resnet = {"resnet18": resnet18, "resnet50": resnet50}[self.spec.model]
            model = resnet(classes, self.spec.size)
        return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def read(self, data: Sequence[str], *, labelled: bool) -> Examples:
        sources = splits.to_score(data, labelled)
        if not labelled:
            sources = [replace(source, labels=None) for source in sources]
        return ImageExamples(sources, self.spec, training=False)

    def read_training(self, data: Sequence[str], *, at_server: bool = False) -> Examples:
        return ImageExamples(splits.to_train(data), self.spec, training=True)

    def read_held_out(self, data: Sequence[str]) -> Examples | None:
        parts = splits.held_out(data)
        return ImageExamples(parts, self.spec, training=False) if parts else None

    def examples_of(self, inputs: Any) -> Examples:
        sources = [picture_of(one, str(number)) for number, one in enumerate(inputs)]
        return ImageExamples(sources, self.spec, training=False)

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        # A stable order breaks ties as `predictions` does.
        hits = outputs.argsort(dim=1, descending=True, stable=True)[:, :5] == targets[:, None]
        return {
            "accuracy": hits[:, 0],
            "top5": hits.any(dim=1),
            "logloss": cross_entropy(outputs, targets, reduction="none"),
        }

    def predictions(self, outputs: Tensor) -> Iterator[dict[str, Any]]:
        return predicted_classes(outputs, self.spec.classes)
