"""The GRU, alone (`naive`) or with a grid of its neighbours' states (`pooling`).

    i = [relu(E x); relu(D vec H)]       z = sigmoid(U0 i + W0 s + b0)
    r = sigmoid(U1 i + W1 s + b1)        h = relu(U2 i + W2 (s r) + b2)
    s <- (1 - z) h + z s                 next step = last step seen + V s + c

x is a step and the class. H sums the neighbours' states in cells around the agent.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from looseknit.tasks.tracks.models.forecaster import Forecasts, View
from looseknit.tasks.tracks.settings import TrackSpec

GRID_SIDE = 16.0  # usual steps


def social_grid(offsets: Tensor, present: Tensor, states: Tensor, cells: int) -> Tensor:
    """[batch, cells, cells, hidden], from each neighbour's offset, presence and state."""
    x, y = ((offsets / GRID_SIDE + 0.5) * cells).floor().unbind(dim=2)
    inside = present & (x >= 0) & (x < cells) & (y >= 0) & (y < cells)
    cell = torch.where(inside, x * cells + y, -1)
    members = cell[:, None] == torch.arange(cells * cells, device=cell.device)[:, None]
    return (members.to(states.dtype) @ states).unflatten(1, (cells, cells))


class SocialGRU(nn.Module):
    def __init__(self, spec: TrackSpec, classes: int) -> None:
        super().__init__()
        hidden, embedding, self._pools = spec.hidden, spec.embedding, spec.model == "pooling"
        self._horizon, self._cells = spec.horizon, spec.grid
        if self._pools:
            self.D = _uniform(embedding, spec.grid**2 * hidden)
        self.E = _uniform(embedding, 2 + classes)
        self.U = _uniform(3, hidden, embedding * (1 + self._pools))
        self.W = _uniform(3, hidden, hidden)
        self.V = nn.Parameter(torch.zeros(2, hidden))
        self.b, self.c = nn.Parameter(torch.zeros(3, hidden)), nn.Parameter(torch.zeros(2))

    def forward(self, view: View) -> Tensor:
        """While it forecasts, neighbours go straight on and keep their last states."""
        own, classes, observed = view.steps[:, 0], view.classes[:, 0], view.steps.shape[2]
        others = self._neighbours_states(view) if self._pools else []
        state, place = own.new_zeros(len(own), self.W.shape[1]), view.places[:, 0, 0]
        path, grid = [], None
        for time in range(observed + self._horizon):
            seen = min(time, observed - 1)
            step = own[:, seen]
            if time >= observed:
                step = step + linear(state, self.V, self.c)
            path.append(place := place + step)
            if others:
                around = view.places[:, 1:, seen + 1] + (time - seen) * view.steps[:, 1:, seen]
                offsets = around - place.detach()[:, None]
                grid = social_grid(offsets, view.present[:, 1:], others[seen], self._cells)
            state = self._advance(state, step, classes, grid)
        paths = torch.stack(path[observed:], dim=1)[:, None]
        return Forecasts(paths, paths.new_zeros(len(paths), 1)).packed()

    @torch.no_grad()
    def _neighbours_states(self, view: View) -> list[Tensor]:
        """After each step seen, by the same weights with an empty grid."""
        present = view.present[:, 1:]
        steps, classes = view.steps[:, 1:][present], view.classes[:, 1:][present]
        state, states = steps.new_zeros(len(steps), self.W.shape[1]), []
        for step in steps.unbind(dim=1):
            state = self._advance(state, step, classes, None)
            states.append(state.new_zeros(*present.shape, state.shape[1]))
            states[-1][present] = state
        return states

    def _advance(self, state: Tensor, step: Tensor, classes: Tensor, grid: Tensor | None) -> Tensor:
        inputs = linear(torch.cat([step, classes], dim=1), self.E).relu()
        if grid is not None:
            inputs = torch.cat([inputs, linear(grid.flatten(1), self.D).relu()], dim=1)
        hidden = state.shape[1]
        driven = linear(inputs, self.U.flatten(0, 1)[:, : inputs.shape[1]], self.b.flatten())
        gates = (driven[:, : 2 * hidden] + linear(state, self.W[:2].flatten(0, 1))).sigmoid()
        z, r = gates[:, :hidden], gates[:, hidden:]
        h = (driven[:, 2 * hidden :] + linear(state * r, self.W[2])).relu()
        return (1 - z) * h + z * state


def _uniform(*shape: int) -> nn.Parameter:
    return nn.Parameter((2 * torch.rand(shape) - 1) * shape[-1] ** -0.5)
