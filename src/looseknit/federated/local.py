"""One party's training in a round. It carries nothing over, so it depends on its input alone."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from looseknit.federated.client_examples import in_whole_batches
from looseknit.federated.layout import Layout, State, as_real, load_state, state_of
from looseknit.federated.plan import Plan
from looseknit.federated.updates import Update
from looseknit.job.data.batches import IndexedBatches, hash_of
from looseknit.tasks.task import Examples, FullTask
from looseknit.training.evaluation import batches_in_order, score
from looseknit.training.settings import LoopSettings
from looseknit.training.stepper import Stepper, create_schedule

_DEFAULT_MU = 0.01


@dataclass
class Learner:
    task: FullTask
    model: nn.Module
    plan: Plan
    before_step: Callable[[], None] = lambda: None
    """It may raise, to end the training."""

    def __post_init__(self) -> None:
        frozen = set(self.plan.frozen)
        for name, parameter in self.model.named_parameters():
            if name in frozen:
                parameter.requires_grad_(False)
        self.state, self.layout = state_of(self.model), Layout(self.model, bool(self.plan.privacy))
        self._device = next(self.model.parameters()).device
        self._change = torch.empty(self.layout.size)

    def update(self, start: State, examples: Examples, round: int) -> Update:
        """As a client. The next call overwrites what it returns."""
        load_state(self.state, start)
        loss = self.train_as_client(examples, round)
        self.layout.subtract(self.state, start, out=self._change)
        return Update(self._change, len(examples), loss)

    def train_as_client(self, examples: Examples, round: int) -> float:
        """From the weights that it has. Returns the mean loss."""
        rounds, step = self.plan.rounds, self.plan.step
        pull = (rounds.mu or _DEFAULT_MU) if rounds.algorithm == "fedprox" else 0.0
        return self._train(examples, round, rounds.local_epochs, step.lr, step.step_size, pull)

    def train_as_server(self, examples: Examples, round: int) -> None:
        rounds, step = self.plan.rounds, self.plan.step
        epochs = 1 if rounds.server_epochs is None else rounds.server_epochs
        size = (rounds.server_batch_size or step.batch_size) * (step.accumulate or 1)
        self._train(examples, round, epochs, rounds.server_lr or step.lr, size, pull=0.0)

    def score(self, examples: Examples) -> dict[str, float]:
        size = self.plan.rounds.eval_batch_size or self.task.scoring_batch_size
        return score(self.task, self.model, batches_in_order(in_whole_batches(examples), size))

    def _train(
        self, examples: Examples, round: int, epochs: int, lr: float | None, size: int, pull: float
    ) -> float:
        """Returns the mean loss. The schedule runs over all rounds, which count from 1."""
        if not epochs:
            return 0.0
        chosen = self.plan.step.model_dump() | {"lr": lr, "epochs": self.plan.rounds.rounds}
        settings, seed = LoopSettings(**chosen), hash_of(self.plan.step.seed, round)
        stepper, schedule = (
            Stepper(self.model, settings, self._device),
            create_schedule(settings, 1),
        )
        anchors: list[tuple[Tensor, Tensor]] = [
            (w, w.detach().clone()) for w in self.model.parameters() if pull and w.requires_grad
        ]
        loss = functools.partial(self._loss, anchors=anchors, pull=pull)
        # torch.manual_seed would format a traceback for each kind of device that is not in use.
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed_all(seed)
        self.model.train()
        random, reader = (
            np.random.default_rng(seed),
            IndexedBatches(in_whole_batches(examples), seed),
        )
        steps, total = math.ceil(len(examples) / size), torch.zeros((), device=self._device)
        has_lone_examples = len(examples) // steps < 2 * (settings.accumulate or 1)
        with _lone_examples_allowed(self.model) if has_lone_examples else contextlib.nullcontext():
            for epoch in range(epochs):
                order = np.array_split(random.permutation(len(examples)), steps)  # none is tiny
                for step, batch in reader.read(epoch, enumerate(part.tolist() for part in order)):
                    self.before_step()
                    done = (epoch * steps + step + 0.5) / (epochs * steps)
                    rate = schedule.rate(round - 1 + done)
                    total += stepper.step(loss, rate, batch) * len(order[step])
        self.model.zero_grad()
        self.state.update(state_of(self.model))  # a model may replace a tensor, and not change it
        return total.item() / (epochs * len(examples))

    def _loss(
        self, inputs: Tensor, targets: Tensor, anchors: list[tuple[Tensor, Tensor]], pull: float
    ) -> Tensor:
        loss = self.task.loss(self.model(inputs.to(self._device)), targets.to(self._device))
        if not pull:
            return loss
        return loss + pull / 2 * sum(as_real(w - start).square().sum() for w, start in anchors)


@contextlib.contextmanager
def _lone_examples_allowed(model: nn.Module) -> Iterator[None]:
    """One value has no variance, so batch norm then uses its running statistics."""

    def choose_statistics(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        layer.training = inputs[0].numel() > inputs[0].shape[1]

    layers = (m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm))
    with contextlib.ExitStack() as hooks:
        for layer in (layer for layer in layers if layer.training):
            hooks.enter_context(layer.register_forward_pre_hook(choose_statistics))
        yield
