"""The models. Each takes a batch of windows, and gives `Forecasts` as one tensor."""

from torch import nn

from looseknit.tasks.tracks.models.attention import Attention
from looseknit.tasks.tracks.models.forecaster import ConstantVelocity, Forecaster
from looseknit.tasks.tracks.models.gru import SocialGRU
from looseknit.tasks.tracks.settings import TrackSpec


def build(spec: TrackSpec) -> nn.Module:
    if spec.model == "constant-velocity":
        return ConstantVelocity(spec.horizon)
    kind = Attention if spec.model == "attention" else SocialGRU
    count, told = (len(spec.classes), 0) if spec.per_class else (1, len(spec.classes))
    return Forecaster([kind(spec, told) for _ in range(count)], spec.scale, told)
