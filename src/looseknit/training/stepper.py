"""One optimizer step: the rate, mixed precision and clipping."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from looseknit.optim.schedules import Schedule
from looseknit.training.settings import LoopSettings

_DEFAULT_RATE = {"sgd": 0.03, "adamw": 1e-3}
_DEFAULT_WEIGHT_DECAY = {"sgd": 1e-4, "adamw": 1e-2}
_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Stepper:
    def __init__(self, model: nn.Module, settings: LoopSettings, device: torch.device) -> None:
        self.optimizer = _optimizer(model, settings)
        self._parameters, self._clip = list(model.parameters()), settings.clip
        self._device = device.type
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self._dtype = _DTYPES[settings.precision or ("bf16" if has_bf16 else "fp32")]
        self.scaler = torch.GradScaler(device.type, enabled=self._dtype == torch.float16)

    def step(self, compute_loss: Callable[[], Tensor], rate: float) -> Tensor:
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.zero_grad()
        with torch.autocast(self._device, self._dtype, enabled=self._dtype is not None):
            loss = compute_loss()
        self.scaler.scale(loss).backward()
        if self._clip:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self._parameters, self._clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss.detach()


def create_schedule(settings: LoopSettings, workers: int) -> Schedule:
    rate, epochs = settings.lr or _DEFAULT_RATE[settings.optimizer], settings.epochs
    scale = settings.batch_size * workers / settings.lr_batch if settings.lr_batch else 1
    thirds = [epochs / 3, epochs * 2 / 3, epochs * 8 / 9]
    return Schedule(
        shape=settings.schedule,
        peak=rate * scale,
        start=rate if scale > 1 else rate * scale / 10,  # Goyal et al. rise from the unscaled rate
        epochs=epochs,
        warmup_epochs=epochs / 20 if settings.warmup_epochs is None else settings.warmup_epochs,
        milestones=tuple(thirds if settings.milestones is None else settings.milestones),
        decay=settings.decay or 0.1,
    )


def _optimizer(model: nn.Module, settings: LoopSettings) -> torch.optim.Optimizer:
    decay = settings.weight_decay
    if decay is None:
        decay = _DEFAULT_WEIGHT_DECAY[settings.optimizer]
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(model.parameters(), weight_decay=decay, fused=True)
    momentum = 0.9 if settings.momentum is None else settings.momentum
    # Not fused: after a GradScaler skips its first step, fused SGD's momentum is uninitialised.
    return torch.optim.SGD(
        model.parameters(), momentum=momentum, nesterov=momentum > 0, weight_decay=decay
    )
