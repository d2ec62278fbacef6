"""What a strategy is: settings, and the mixer that they start on each worker."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from looseknit.cluster.collectives import Read
from looseknit.cluster.group import Group
from looseknit.errors import UsageError
from looseknit.replica import Replica, Weights
from looseknit.strategies.policies import Policy


class Mixer:
    """One worker's running side of a strategy. As it stands, it mixes nothing.

    Workers come to a barrier to validate and to finish, and need not have taken as many steps.
    One that is early keeps serving the others through `idle` and `answer`.
    """

    rounds = 0
    """How many rounds this worker has begun in which every other must take part."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights

    def wrap(self, module: nn.Module, until_end: ExitStack) -> nn.Module:
        """If it shares gradients: the module that the loop calls."""
        raise NotImplementedError

    def begin_epoch(self, epoch: int) -> Any:
        """Return a request, other than None, for every worker to `answer` before it goes on."""

    def step(self) -> Any:
        """Mix after an optimizer step. May return a request, as `begin_epoch` does."""

    def answer(self, request: Any) -> None:
        """Act on some worker's request. Every worker is here at once."""

    def idle(self, rounds: int) -> None:
        """Take part without a step of our own: some worker has begun `rounds` rounds."""

    def settle(self, steps: list[int]) -> None:
        """Bring in the messages in flight. Every worker is here, after that many `steps`."""

    def contribution(self) -> tuple[Read, float]:
        """This worker's x, by spans of `weights`, and its w: the job's model is sum(x) / sum(w)."""
        return self.weights.read, 1.0

    def restart(self, weights: Weights) -> None:
        """Mix these from now on. Every worker is here, has settled, and holds the same values."""
        self.weights = weights

    def state_dict(self) -> dict[str, Any]:
        """What to save besides the weights. `rounds` is equal on workers that saved at one point.

        In lock-step it is loaded only by the same worker of as many. Otherwise any may load it.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called before the first step."""


@dataclass(frozen=True)
class Strategy(ABC):
    name: ClassVar[str]

    _policy: ClassVar[Policy]
    _sends_by_gloo: ClassVar[bool] = False

    @abstractmethod
    def _start(self, replica: Replica, group: Group) -> Mixer:
        """Called on every founder at once, and on each later worker when it is let in."""

    def _adjust(self, replica: Replica, workers: Callable[[], int]) -> AbstractContextManager[None]:
        """Whatever the strategy does to the optimizer, for the length of the job."""
        return nullcontext()


def require_at_least(least: int, **options: int) -> None:
    for name, value in options.items():
        if not isinstance(value, int) or value < least:
            raise UsageError(f"{name} is {value!r}. Give a whole number, {least} or more.")
