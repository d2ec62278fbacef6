"""What all models share: each agent's own point of view, and the shape of a forecast.

Here a point is a complex number, so turning and scaling are one multiplication.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

# While training. Recordings differ in pace and in how much their annotations jitter.
_LOG_PACE = 0.5
_JITTER, _JITTERED_SHARE = 0.15, 0.5
_CLASS_HIDDEN_SHARE = 0.1


class Forecasts(NamedTuple):
    paths: Tensor
    """[batch, guesses, horizon, 2]. The best guess is first, and any alternatives follow."""
    logits: Tensor
    """[batch, guesses]. The best guess's means nothing."""

    def packed(self) -> Tensor:
        return torch.cat([self.paths.flatten(2), self.logits[..., None]], dim=2)

    @staticmethod
    def of(packed: Tensor) -> "Forecasts":
        return Forecasts(packed[..., :-1].unflatten(2, (-1, 2)), packed[..., -1])


class View(NamedTuple):
    """The agent is at 0 and heads along x, and 1 is a usual step. It is first among the members."""

    places: Tensor
    """[batch, members, observe, 2]"""
    steps: Tensor
    """[batch, members, observe - 1, 2]"""
    present: Tensor
    """[batch, members]"""
    classes: Tensor
    """[batch, members, classes], all 0 if unknown."""


class ConstantVelocity(nn.Module):
    def __init__(self, horizon: int) -> None:
        super().__init__()
        self.horizon = horizon
        self.unused = nn.Parameter(torch.zeros(1))  # optimizers and strategies need one

    def forward(self, windows: Tensor) -> Tensor:
        paths = straight_on(-windows[:, 0, -2, :2].nan_to_num(), self.horizon)[:, None]
        return Forecasts(paths, (self.unused * 0).expand(len(paths), 1)).packed()


def straight_on(step: Tensor, horizon: int) -> Tensor:
    return step[:, None] * torch.arange(1, horizon + 1, device=step.device)[:, None]


class Forecaster(nn.Module):
    """One network, or one for each class. A network takes a `View`, and gives packed forecasts."""

    def __init__(self, networks: Sequence[nn.Module], scale: float, classes: int) -> None:
        super().__init__()
        self.networks, self._scale, self._classes = nn.ModuleList(networks), scale, classes

    def forward(self, windows: Tensor) -> Tensor:
        stretch = windows[:, :1, :1, 3]
        places = torch.complex(windows[..., 0], windows[..., 1]) / self._scale / stretch
        classes, present = windows[:, :, -1, 2], ~places[..., -1].isnan()
        told = classes[..., None] == torch.arange(self._classes, device=windows.device)
        draws = torch.rand(5, len(windows), 1, 1, device=windows.device) if self.training else None
        if draws is not None:
            jitter = _JITTER * draws[0] * (draws[1] < _JITTERED_SHARE)
            places = places + jitter * torch.randn_like(places)
            told &= draws[2] > _CLASS_HIDDEN_SHARE
        places = _filled_backwards(places)
        origin, unit = places[:, :1, -1:], _heading(places[:, :1])
        mirror = torch.ones_like(unit.real)
        if draws is not None:
            unit, mirror = unit * (_LOG_PACE * (2 * draws[3] - 1)).exp(), (draws[4] - 0.5).sign()
        seen = (places - origin) / unit
        points = torch.stack([seen.real, seen.imag * mirror], dim=3)
        view = View(points, points.diff(dim=2), present, told.float())
        paths, logits = Forecasts.of(self._forecast(view, classes[:, 0]).float())
        ahead = torch.complex(paths[..., 0], paths[..., 1] * mirror) * unit + origin
        return Forecasts(torch.view_as_real(ahead * stretch) * self._scale, logits).packed()

    def _forecast(self, view: View, classes: Tensor) -> Tensor:
        if len(self.networks) == 1:
            return self.networks[0](view)
        classes = classes.clamp(min=0)  # an unknown one is taken for the commonest
        # Those with no agent in the batch run too, since DDP waits for every gradient.
        parts = [
            network(View(*(tensor[classes == number] for tensor in view)))
            for number, network in enumerate(self.networks)
        ]
        return torch.cat(parts)[classes.argsort(stable=True).argsort()]


def _filled_backwards(places: Tensor) -> Tensor:
    """A short track is taken to have arrived in a straight line."""
    points = list(places.unbind(dim=2))
    points[-1] = torch.where(points[-1].isnan(), 0, points[-1])
    for time in reversed(range(len(points) - 1)):
        guess = 2 * points[time + 1] - points[min(time + 2, len(points) - 1)]
        points[time] = torch.where(points[time].isnan(), guess, points[time])
    return torch.stack(points, dim=2)


def _heading(own: Tensor) -> Tensor:
    """Of its latest move, or along x if it has never moved."""
    heading = torch.ones_like(own[..., :1])
    for earlier in own[..., :-1].split(1, dim=2):
        move = own[..., -1:] - earlier
        heading = torch.where(move.abs() > 1e-4, move.sgn(), heading)
    return heading
