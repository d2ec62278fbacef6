"""Keeps an Adam-like optimizer's steps as long as they would be under all-reduce.

It divides by the size of the gradient that it sees. One worker's is noisier than the mean of n, so
left alone the workers' mean moves up to sqrt(n) times slower than the user's rate intends.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, optim

from looseknit.optim import MomentumRMSprop

_ADAMS = (optim.Adam, optim.NAdam, optim.RAdam, optim.Adamax)
_ADAPTIVE = (*_ADAMS, optim.RMSprop, optim.Adagrad, MomentumRMSprop)
_MEASURED_EVERY = 8  # steps
_TENSORS, _NUMBERS = 16, 2048  # the sample: so many of each of so many
_SMOOTHING = 0.25


@contextmanager
def matching_allreduce(optimizer: optim.Optimizer, workers: Callable[[], int]) -> Iterator[None]:
    """Raises the rate inside each step alone, so that schedulers and logs see the user's."""
    if not isinstance(optimizer, _ADAPTIVE):
        yield
        return
    gain = _Gain(optimizer, workers)
    with (
        optimizer.register_step_pre_hook(gain.before_step),
        optimizer.register_step_post_hook(gain.after_step),
    ):
        try:
            yield
        finally:
            gain.restore()


class _Gain:
    """If a part s of a gradient's square is signal, the mean of n keeps s + (1 - s) / n of it.

    Noise is new in every batch, so s is taken to be the cosine between two gradients in a row.
    """

    def __init__(self, optimizer: optim.Optimizer, workers: Callable[[], int]) -> None:
        self._optimizer, self._workers = optimizer, workers
        self._signal: float | None = None
        self._steps = 0
        self._earlier: list[Tensor] = []
        self._set_aside: list[tuple[dict[str, Any], dict[str, Any]]] = []
        trained = [p for g in optimizer.param_groups for p in g["params"] if p.requires_grad]
        self._sampled = sorted(trained, key=Tensor.numel)[-_TENSORS:]

    @torch.compiler.disable
    def before_step(self, *_: object) -> None:
        self.restore()  # after a step that raised
        if self._signal is None or (workers := self._workers()) <= 1:
            return
        gain = (self._signal + (1 - self._signal) / workers) ** -0.5
        for group in self._optimizer.param_groups:
            changed = {"lr": group["lr"] * gain}
            if group.get("decoupled_weight_decay"):  # it is multiplied by the rate
                changed["weight_decay"] = group["weight_decay"] / gain
            self._set_aside.append((group, {key: group[key] for key in changed}))
            group.update(changed)

    @torch.compiler.disable
    def after_step(self, *_: object) -> None:
        self.restore()
        if self._workers() <= 1:
            self._steps = 0
            return
        if self._steps % _MEASURED_EVERY == 0:
            self._earlier = self._sample()
        elif self._steps % _MEASURED_EVERY == 1 and self._sampled:
            pairs = zip(self._earlier, self._sample(), strict=True)
            cosines = torch.stack([(a @ b / (a.norm() * b.norm())).cpu() for a, b in pairs])
            # Unused parameters and overflows give NaN. A swing back and forth is signal too.
            if math.isfinite(signal := cosines.nanmean().abs().item()):
                known = signal if self._signal is None else self._signal
                self._signal = min(known + _SMOOTHING * (signal - known), 1)
        self._steps += 1

    def restore(self) -> None:
        while self._set_aside:
            group, values = self._set_aside.pop()
            group.update(values)

    def _sample(self) -> list[Tensor]:
        samples = []
        for parameter in self._sampled:
            stride = parameter.numel() // _NUMBERS | 1  # odd, so as not to follow one column
            places = torch.arange(0, parameter.numel(), stride, device=parameter.device)
            if parameter.grad is None or parameter.grad.is_sparse:
                samples.append(torch.zeros(len(places), device=parameter.device))
            else:
                samples.append(parameter.grad.detach().take(places).real.float())
        return samples
