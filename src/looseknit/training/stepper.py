"""One optimizer step: the rate, accumulation, mixed precision and clipping."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from looseknit.optim import MomentumRMSprop
from looseknit.optim.adam_weight_decay import AdamWeightDecay
from looseknit.optim.schedules import Schedule
from looseknit.training.settings import LoopSettings, StepSettings

_DEFAULT_WEIGHT_DECAY = {
    "sgd": 1e-4,
    "adamw": 1e-2,
    "adam-weight-decay": 1e-4,
    "momentum-rmsprop": 0,
}
_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Stepper:
    def __init__(self, model: nn.Module, settings: StepSettings, device: torch.device) -> None:
        self.optimizer = _optimizer(model, settings)
        self._parameters, self._clip = list(model.parameters()), settings.clip
        self._clip_by, self._device = settings.clip_by, device.type
        self._accumulate = settings.accumulate or 1
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self._dtype = _DTYPES[settings.precision or ("bf16" if has_bf16 else "fp32")]
        self.scaler = torch.GradScaler(
            device.type,
            init_scale=settings.loss_scale or 2.0**16,
            growth_interval=settings.loss_scale_window or 2000,
            enabled=self._dtype == torch.float16 or bool(settings.loss_scale),
        )

    def step(
        self,
        mean_loss: Callable[[Tensor, Tensor], Tensor],
        rate: float,
        batch: Sequence[Tensor],
        no_sync: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> Tensor:
        """`batch` is all of the step's inputs and targets. It goes through the model in parts,
        of which all but the last run under `no_sync`, as DistributedDataParallel's does."""
        self.optimizer.zero_grad()
        count, losses = min(self._accumulate, examples := len(batch[1])), list[Tensor]()
        for inputs, targets in zip(*(tensor.tensor_split(count) for tensor in batch), strict=True):
            with no_sync() if len(losses) + 1 < count else nullcontext():
                with torch.autocast(self._device, self._dtype, enabled=self._dtype is not None):
                    loss = mean_loss(inputs, targets) * (len(targets) / examples)
                self.scaler.scale(loss).backward()
            losses.append(loss.detach())
        self.apply_gradient(rate)
        return torch.stack(losses).sum()

    def apply_gradient(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group.get("rate_factor", 1)
        if self._clip:
            self.scaler.unscale_(self.optimizer)
            self._clip_gradient(self._clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def _clip_gradient(self, bound: float) -> None:
        if self._clip_by == "value":
            nn.utils.clip_grad_value_(self._parameters, bound)
        elif self._clip_by == "tensor-norm":
            for parameter in self._parameters:
                nn.utils.clip_grad_norm_(parameter, bound)
        else:
            nn.utils.clip_grad_norm_(self._parameters, bound)


def create_schedule(settings: LoopSettings, workers: int) -> Schedule:
    rate, epochs = settings.lr or (0.03 if settings.optimizer == "sgd" else 1e-3), settings.epochs
    scale = settings.step_size * workers / settings.lr_batch if settings.lr_batch else 1
    thirds = [epochs / 3, epochs * 2 / 3, epochs * 8 / 9]
    start = rate if scale > 1 else rate * scale / 10  # Goyal et al. rise from the unscaled rate
    warmup = epochs / 20 if settings.warmup_share is None else epochs * settings.warmup_share
    return Schedule(
        shape=settings.schedule,
        peak=rate * scale,
        start=0.0 if settings.schedule == "polynomial" else start,
        epochs=epochs,
        warmup_epochs=warmup if settings.warmup_epochs is None else settings.warmup_epochs,
        milestones=tuple(thirds if settings.milestones is None else settings.milestones),
        decay=settings.decay or 0.1,
        power=settings.power or 1.0,
        end=settings.end_lr or 0.0,
    )


def _optimizer(model: nn.Module, settings: StepSettings) -> torch.optim.Optimizer:
    decay = settings.weight_decay
    if decay is None:
        decay = _DEFAULT_WEIGHT_DECAY[settings.optimizer]
    groups = _groups(model, settings)
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(groups, weight_decay=decay, fused=True)
    if settings.optimizer == "adam-weight-decay":
        return AdamWeightDecay(groups, weight_decay=decay)
    if settings.optimizer == "momentum-rmsprop":
        shares = settings.model_dump(include={"momentum_decay", "update_decay"}, exclude_none=True)
        return MomentumRMSprop(groups, weight_decay=decay, **shares)
    momentum = 0.9 if settings.momentum is None else settings.momentum
    # Not fused: after a GradScaler skips its first step, fused SGD's momentum is uninitialised.
    return torch.optim.SGD(groups, momentum=momentum, nesterov=momentum > 0, weight_decay=decay)


def _groups(model: nn.Module, settings: StepSettings) -> list[dict[str, Any]]:
    """A model's `rate_factors`, by a parameter's name, are for AdamW, whose steps have no scale."""
    factors = getattr(model, "rate_factors", {}) if settings.optimizer == "adamw" else {}
    members: dict[tuple[bool, float], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        is_spared = any(word.lower() in name.lower() for word in settings.no_decay or ())
        members.setdefault((is_spared, factors.get(name, 1)), []).append(parameter)
    return [
        {"params": members[is_spared, factor]}
        | ({"weight_decay": 0.0} if is_spared else {})
        | ({"rate_factor": factor} if factor != 1 else {})
        for is_spared, factor in sorted(members)
    ]
