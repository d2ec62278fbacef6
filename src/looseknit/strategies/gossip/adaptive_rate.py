"""Keeps an Adam-like optimizer's steps as long as they would be under all-reduce.

It divides by the size of the gradient that it sees. One worker's is noisier than the mean of n, so
left alone the workers' mean moves up to sqrt(n) times slower than the user's rate intends.
"""

import math

import torch
from torch import Tensor, optim

from looseknit.optim import MomentumRMSprop
from looseknit.replica.fragments import local

_ADAMS = (optim.Adam, optim.NAdam, optim.RAdam, optim.Adamax)
_ADAPTIVE = (*_ADAMS, optim.RMSprop, optim.Adagrad, MomentumRMSprop)
_MEASURED_EVERY = 8  # steps
_TENSORS, _NUMBERS = 16, 2048  # the sample: so many of each of so many
_SMOOTHING = 0.25


def is_adaptive(optimizer: optim.Optimizer) -> bool:
    return isinstance(optimizer, _ADAPTIVE) or is_muon(optimizer)


def is_muon(optimizer: optim.Optimizer) -> bool:
    """torch's, or one of those that do AdamW's step too, for groups whose `use_muon` is false."""
    return type(optimizer).__name__ == "Muon" or "use_muon" in optimizer.param_groups[0]


class Gain:
    """If a part s of a gradient's square is signal, the mean of n keeps s + (1 - s) / n of it.

    Noise is new in every batch, so s is taken to be the cosine between two gradients in a row.
    """

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self._signal: float | None = None
        self._steps = 0
        self._earlier: list[Tensor] = []
        self._measured: tuple[Tensor, torch.cuda.Event | None] | None = None
        trained = [p for g in optimizer.param_groups for p in g["params"] if p.requires_grad]
        self._sampled = sorted(trained, key=Tensor.numel)[-_TENSORS:]

    def for_workers(self, workers: int) -> float:
        """What to multiply the rate by."""
        self._collect()
        signal = 1.0 if self._signal is None else self._signal
        return float((signal + (1 - signal) / workers) ** -0.5)

    def measure(self) -> None:
        """Call it after each step."""
        if self._steps % _MEASURED_EVERY == 0:
            self._earlier = self._sample()
        elif self._steps % _MEASURED_EVERY == 1 and self._sampled:
            pairs, device = zip(self._earlier, self._sample(), strict=True), self._sampled[0].device
            cosines = torch.stack([(a @ b / (a.norm() * b.norm())).to(device) for a, b in pairs])
            # Unused parameters and overflows give NaN. A swing back and forth is signal too.
            signal = cosines.nanmean().abs().to("cpu", non_blocking=cosines.is_cuda)
            copied = torch.cuda.current_stream(device).record_event() if cosines.is_cuda else None
            self._measured = signal, copied
        self._steps += 1

    def _collect(self) -> None:
        """A GPU is not waited for: what it measured counts from when it is here."""
        if self._measured is None or (self._measured[1] and not self._measured[1].query()):
            return
        signal, self._measured = self._measured[0].item(), None
        if math.isfinite(signal):
            known = signal if self._signal is None else self._signal
            self._signal = min(known + _SMOOTHING * (signal - known), 1)

    def _sample(self) -> list[Tensor]:
        samples = []
        for parameter in self._sampled:
            count = local(parameter).numel()
            stride = count // _NUMBERS | 1  # odd, so as not to follow one column
            places = torch.arange(0, count, stride, device=parameter.device)
            if parameter.grad is None or parameter.grad.is_sparse:
                samples.append(torch.zeros(len(places), device=parameter.device))
            else:
                samples.append(local(parameter.grad).detach().take(places).real.float())
        return samples
