"""One party's training in a round. It carries nothing over, so it depends on its input alone."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from looseknit.federated.layout import Layout, State, load_state, state_of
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
        self.state, self.layout = state_of(self.model), Layout(self.model, bool(self.plan.privacy))
        self._device = next(self.model.parameters()).device
        self._change = torch.empty(self.layout.size)

    def update(self, start: State, examples: Examples, round: int) -> Update:
        """As a client. The next call overwrites what it returns."""
        rounds, step = self.plan.rounds, self.plan.step
        load_state(self.state, start)
        pull = (rounds.mu or _DEFAULT_MU) if rounds.algorithm == "fedprox" else 0.0
        loss = self._train(examples, round, rounds.local_epochs, step.lr, step.step_size, pull)
        self.layout.subtract(self.state, start, out=self._change)
        return Update(self._change, len(examples), loss)

    def train_as_server(self, examples: Examples, round: int) -> None:
        rounds, step = self.plan.rounds, self.plan.step
        epochs = 1 if rounds.server_epochs is None else rounds.server_epochs
        size = (rounds.server_batch_size or step.batch_size) * (step.accumulate or 1)
        self._train(examples, round, epochs, rounds.server_lr or step.lr, size, pull=0.0)

    def score(self, examples: Examples) -> dict[str, float]:
        size = self.plan.rounds.eval_batch_size or self.task.scoring_batch_size
        return score(self.task, self.model, batches_in_order(examples, size))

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
            (w, w.detach().clone()) for w in self.model.parameters() if pull
        ]
        loss = functools.partial(self._loss, anchors=anchors, pull=pull)
        torch.manual_seed(seed)
        self.model.train()
        random, reader = np.random.default_rng(seed), IndexedBatches(examples, seed)
        steps, total = math.ceil(len(examples) / size), torch.zeros((), device=self._device)
        for epoch in range(epochs):
            order = np.array_split(random.permutation(len(examples)), steps)  # no batch is tiny
            for step, batch in reader.read(epoch, enumerate(part.tolist() for part in order)):
                self.before_step()
                rate = schedule.rate(round - 1 + (epoch * steps + step + 0.5) / (epochs * steps))
                total += stepper.step(loss, rate, batch) * len(order[step])
        self.model.zero_grad()
        self.state.update(state_of(self.model))  # a model may replace a tensor, and not change it
        return total.item() / (epochs * len(examples))

    def _loss(
        self, inputs: Tensor, targets: Tensor, anchors: list[tuple[Tensor, Tensor]], pull: float
    ) -> Tensor:
        loss = self.task.loss(self.model(inputs.to(self._device)), targets.to(self._device))
        return loss + pull / 2 * sum((w - start).square().sum() for w, start in anchors)
