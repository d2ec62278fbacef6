"""The default model: it attends to its neighbours, and gives a best guess and 20 alternatives."""

import torch
from torch import Tensor, nn

from looseknit.tasks.tracks.models.forecaster import Forecasts, View, straight_on
from looseknit.tasks.tracks.settings import TrackSpec

ALTERNATIVES = 20

_HEADS, _BLOCKS, _DROPOUT = 4, 2, 0.1
_NEAR = 8.0  # usual steps
_STILL = 0.2  # of a usual step: below this, a pace says little


class Attention(nn.Module):
    def __init__(self, spec: TrackSpec, classes: int) -> None:
        super().__init__()
        width, narrow, self._horizon = 2 * spec.hidden, spec.embedding, spec.horizon
        self.own = nn.Linear(6 * (spec.observe - 1) + 1 + classes, width)
        self.other = nn.Sequential(
            nn.Linear(11 + classes, narrow), nn.ReLU(), nn.Linear(narrow, narrow), nn.ReLU()
        )
        self.queries = nn.Linear(width, _HEADS * narrow)
        self.social = nn.Linear(_HEADS * narrow, width)
        self.blocks = nn.ModuleList(_block(width) for _ in range(_BLOCKS))
        self.norm = nn.LayerNorm(width)
        self.best = nn.Linear(width, 2 * spec.horizon)
        self.alternatives = nn.Linear(width, ALTERNATIVES * 2 * spec.horizon)
        self.likelihoods = nn.Linear(width, ALTERNATIVES)
        nn.init.zeros_(self.best.weight)
        nn.init.zeros_(self.best.bias)
        nn.init.normal_(self.alternatives.weight, std=0.01)

    def forward(self, view: View) -> Tensor:
        steps = view.steps[:, 0]
        pace = steps.norm(dim=2).mean(dim=1, keepdim=True) + _STILL
        shape = steps / pace[..., None]
        wobble = (4 * (shape - shape.mean(dim=1, keepdim=True))).asinh()
        features = [x.flatten(1) for x in (steps.asinh(), shape, wobble, pace.log())]
        state = self.own(torch.cat([*features, view.classes[:, 0]], dim=1))
        state = state + self.social(self._attend(view, state))
        for block in self.blocks:
            state = state + block(state)
        state = self.norm(state)
        # It predicts how each step will differ from the last one seen, in its own pace.
        changes = torch.cat([self.best(state), self.alternatives(state)], dim=1) * pace / 4
        changes = changes.unflatten(1, (1 + ALTERNATIVES, self._horizon, 2))
        paths = straight_on(steps[:, -1], self._horizon)[:, None] + changes.cumsum(dim=2)
        return Forecasts(paths, nn.functional.pad(self.likelihoods(state), (1, 0))).packed()

    def _attend(self, view: View, state: Tensor) -> Tensor:
        """The agent attends to itself too, so there is always someone."""
        places, steps = view.places[:, :, -1], view.steps[:, :, -3:].mean(dim=2)
        earlier, closing = view.places[:, :, 0] - view.places[:, :1, 0], steps - steps[:, :1]
        nearness = (-places.norm(dim=2, keepdim=True) / _NEAR * 2).exp()
        motion = [places / 2, earlier / 2, steps, 2 * closing, (places + 4 * closing) / 2]
        others = self.other(torch.cat([torch.cat(motion, 2).asinh(), nearness, view.classes], 2))
        queries = self.queries(state).unflatten(1, (_HEADS, others.shape[2]))
        scores = queries @ others.transpose(1, 2) / others.shape[2] ** 0.5
        weights = scores.masked_fill(~view.present[:, None], -torch.inf).softmax(dim=2)
        return (weights @ others).flatten(1)


def _block(width: int) -> nn.Module:
    layers = [nn.Linear(width, width), nn.GELU(), nn.Dropout(_DROPOUT), nn.Linear(width, width)]
    return nn.Sequential(nn.LayerNorm(width), *layers)
