"""What the task asks of a model, whether it is ours or Transformers'."""

from typing import Any

from torch import Tensor, nn


class LanguageModel(nn.Module):
    longest: int
    """The most tokens that it can read at once."""

    def forward(self, windows: Tensor) -> Tensor:
        """From (batch, time, 2) of ids and positions to logits. Position 0 begins a segment."""
        raise NotImplementedError

    def read_on(self, ids: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """The logits for the token after `ids`, and a cache that spares reading those again."""
        raise NotImplementedError

    def as_transformers(self) -> Any:
        """An equal model of Transformers'. This one may be used up."""
        raise NotImplementedError
