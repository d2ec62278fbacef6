"""One step of DP-SGD (Abadi et al., 2016). opacus finds and clips each example's gradient."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from opacus.validators import ModuleValidator
from torch import Tensor, nn

from looseknit.errors import UsageError, quoted
from looseknit.federated.plan import Account
from looseknit.federated.privacy.randomness import gaussian
from looseknit.tasks.task import FullTask
from looseknit.training.settings import StepSettings
from looseknit.training.stepper import Stepper


def require_trainable(model: nn.Module) -> None:
    for name, layer in model.train().named_modules():
        kind = type(layer).__name__
        # opacus passes over a batch norm with nothing to train, which still mixes examples.
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training:
            raise _refusal(name, f"is a {kind}, which mixes examples. Use GroupNorm or LayerNorm")
        validate = ModuleValidator.VALIDATORS.get(type(layer))
        if validate and any(w.requires_grad for w in layer.parameters()) and validate(layer):
            raise _refusal(name, f"is a {kind}. Use its counterpart in opacus.layers")
    for name, weights in model.named_parameters():
        if weights.requires_grad and weights.is_complex():
            raise _refusal(name, "is complex. Use real weights")


def _refusal(name: str, why: str) -> UsageError:
    return UsageError(f"--dp-unit example cannot train this model: {quoted(name)} {why}.")


@contextlib.contextmanager
def gradients_by_example(model: nn.Module) -> Iterator[None]:
    for layer in model.modules():
        if getattr(layer, "inplace", False):  # which opacus's hooks do not allow
            layer.inplace = False  # type: ignore[assignment]
    # Not strict: that refuses a layer for having any buffer, even a constant one.
    hooked = GradSampleModule(model, loss_reduction="sum", strict=False)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook")
            yield
    finally:
        hooked.to_standard_module()


class PrivateStepper(Stepper):
    """Its noise is from a secure source, where opacus's would follow torch's seed."""

    def __init__(
        self, task: FullTask, model: nn.Module, settings: StepSettings, account: Account
    ) -> None:
        self._place = next(model.parameters()).device
        super().__init__(model, settings, self._place)
        self._task, self._model, self._account = task, model, account
        self._part = settings.batch_size * 2
        self._trained: dict[str, Any] = {
            name: weights for name, weights in model.named_parameters() if weights.requires_grad
        }
        self._clipper = DPOptimizer(
            self.optimizer,
            noise_multiplier=account.noise,
            max_grad_norm=account.terms.clip,
            expected_batch_size=None,
            loss_reduction="sum",
        )

    def noisy_step(
        self,
        rate: float,
        batch: Sequence[Tensor],
        anchors: Sequence[tuple[Any, Tensor]],
        pull: float,
    ) -> float:
        """An empty `batch` is a step of noise alone. Returns the sum of the examples' losses."""
        self._clipper.zero_grad(set_to_none=True)
        parts = zip(*(tensor.to(self._place).split(self._part) for tensor in batch), strict=True)
        loss, account = sum(self._add_clipped(*part) for part in parts), self._account
        for weights in self._trained.values():
            noise = gaussian(weights.numel()).view(weights.shape).to(self._place)
            total = noise * (account.noise * account.terms.clip)
            total += 0 if weights.summed_grad is None else weights.summed_grad
            weights.grad = torch.empty_like(weights).copy_(total / account.batch)
        for weights, start in anchors:  # fedprox's penalty depends on no example
            weights.grad = pull * (weights.detach() - start) + weights.grad
        self.apply_gradient(rate)
        return loss

    def _add_clipped(self, inputs: Tensor, targets: Tensor) -> float:
        try:
            (loss := self._losses(self._model(inputs), targets).sum()).backward()
        except (RuntimeError, AttributeError, TypeError) as error:
            why = f"fails under opacus: {str(error).splitlines()[0].rstrip('.')}"
            raise _refusal(type(self._model).__name__, why) from None
        for name, weights in self._trained.items():
            shape = (len(targets), *weights.shape)
            if weights.grad is None and weights.grad_sample is None:
                weights.grad_sample = weights.new_zeros(shape)
            if getattr(weights.grad_sample, "shape", None) != shape:
                raise _refusal(name, "has no gradient for each example. Freeze it")
            # Or one example could show itself, by spoiling the whole update.
            weights.grad_sample.nan_to_num_(0, 0, 0)
        self._clipper.clip_and_accumulate()
        for weights in self._trained.values():
            weights.grad_sample = weights.grad = None
        return loss.item()

    def _losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Each example's alone: a batch's mean may weigh one by the others, as over tokens."""

        def loss(output: Tensor, target: Tensor) -> Tensor:
            return self._task.loss(output[None], target[None])

        try:
            return torch.as_tensor(torch.vmap(loss)(outputs, targets))
        except RuntimeError:
            return torch.stack(list(map(loss, outputs, targets)))
