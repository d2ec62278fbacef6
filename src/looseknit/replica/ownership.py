"""Under DDP every worker of a replica has every parameter. Each mixes some, and passes them on."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from looseknit.replica.weights import Weights


class ReplicaSeat(NamedTuple):
    """A worker's, in its replica."""

    number: int = 0
    size: int = 1
    broadcast: Callable[[Tensor, int], None] = lambda tensor, source: None


def owners_of(parameters: Mapping[str, Tensor], size: int) -> dict[str, int]:
    """The largest go first, each to whoever has the fewest numbers."""
    loads, owners = [0] * size, {}
    for name in sorted(parameters, key=lambda name: -parameters[name].numel()):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += parameters[name].numel()
    return owners


def pass_on(weights: Weights, owner: int, seat: ReplicaSeat) -> None:
    for fragment in weights.fragments:
        seat.broadcast(values := weights.read(fragment), owner)
        if owner != seat.number:
            weights.write(fragment, values)
