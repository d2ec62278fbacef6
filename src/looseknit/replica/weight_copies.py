"""Weights that an optimizer keeps in its state: master copies, Lookahead's, schedule-free ones.

Its next step would put them back, and undo the mixing. So they are moved as far as the weights are.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from looseknit.replica.fragments import local
from looseknit.replica.optimizers import Optimizers

Pairs = list[tuple[Tensor, Tensor]]
Key = tuple[int, Hashable]

_WITHOUT_COPIES = ("torch.optim.", "looseknit.")
_NEAR = 0.5  # of the weights' length
_LOOKS_EVERY = 64  # steps, after so many in which it always does


class WeightCopies:
    def __init__(self, optimizers: Optimizers) -> None:
        unknown = (o for o in optimizers.all if not type(o).__module__.startswith(_WITHOUT_COPIES))
        self._states = list({id(o.state): o for o in unknown if "state" in vars(o)}.values())
        self._followed: set[Key] = set()
        self._lengths: dict[Key, float] = {}
        self._steps = 0

    def after_step(self) -> None:
        """One that never changes is an anchor, such as pretrained weights, and must stay put."""
        self._steps += 1
        if self._states and (self._steps < _LOOKS_EVERY or self._steps % _LOOKS_EVERY == 0):
            for key, pairs in self._candidates().items():
                if key not in self._followed:
                    length = _length(copy for copy, _ in pairs)
                    if self._lengths.setdefault(key, length) != length and _are_near(pairs):
                        self._followed.add(key)

    @contextmanager
    def following(self, from_start: bool = False) -> Iterator[None]:
        """Round whatever moves the weights for good. At the start, anchors follow too."""
        pairs = []
        if self._followed or (from_start and self._states):
            for key, found in self._candidates().items():
                pairs += found if key in self._followed or (from_start and _are_near(found)) else []
        for copy, parameter in pairs:
            copy.data.sub_(parameter.data.to(copy.device))
        try:
            yield
        finally:
            for copy, parameter in pairs:
                copy.data.add_(parameter.data.to(copy.device))

    def _candidates(self) -> dict[Key, Pairs]:
        found: dict[Key, Pairs] = defaultdict(list)
        for index, optimizer in enumerate(self._states):
            for parameter, state in optimizer.state.items():
                for name, value in state.items() if isinstance(state, dict) else ():
                    if _may_be_copy(value, parameter):
                        found[index, name].append((local(value), local(parameter)))
        return found


def _may_be_copy(value: object, parameter: object) -> bool:
    if not (isinstance(value, Tensor) and isinstance(parameter, Tensor)):
        return False
    is_alike = value.shape == parameter.shape and value.layout == torch.strided
    is_apart = is_alike and local(value).data_ptr() != local(parameter).data_ptr()
    return is_apart and value.is_floating_point()


def _are_near(pairs: Pairs) -> bool:
    gap = _length(copy.data - parameter.data.to(copy.device) for copy, parameter in pairs)
    return gap <= _NEAR * _length(parameter for _, parameter in pairs)


def _length(tensors: Iterable[Tensor]) -> float:
    norms = (torch.linalg.vector_norm(tensor.data.float()).cpu().double() for tensor in tensors)
    return float(torch.stack(list(norms)).norm())
