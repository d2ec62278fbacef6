"""Models of a row's vector. No layer mixes examples, so each one's gradient can be clipped."""

import torch
from torch import Tensor, nn

_HIDDEN, _DROPOUT = 64, 0.1


class TableModel(nn.Module):
    """A linear model, to which `hidden` adds what it cannot express. Both begin at `prior`."""

    def __init__(self, inputs: int, prior: Tensor, is_linear: bool) -> None:
        super().__init__()
        self.linear = _silent(inputs, len(prior))
        with torch.no_grad():
            self.linear.bias.copy_(prior)
        self.hidden = None if is_linear else _network(inputs, len(prior))

    def forward(self, rows: Tensor) -> Tensor:
        outputs = self.linear(rows)
        return outputs if self.hidden is None else outputs + self.hidden(rows)


def _network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, _HIDDEN),
        nn.ReLU(),
        nn.Dropout(_DROPOUT),
        nn.Linear(_HIDDEN, _HIDDEN),
        nn.ReLU(),
        _silent(_HIDDEN, outputs),
    )


def _silent(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
