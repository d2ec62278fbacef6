"""One party's training in a round. It carries nothing over, so it depends on its input alone."""

import contextlib
import functools
import math
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from looseknit.federated.buffers import buffers_in, require_constant
from looseknit.federated.client_examples import in_whole_batches
from looseknit.federated.layout import Layout, State, as_real, load_state, state_of
from looseknit.federated.plan import Account, Plan
from looseknit.federated.updates import Update
from looseknit.job.data.batches import IndexedBatches, hash_of
from looseknit.tasks.table.examples import TableExamples
from looseknit.tasks.task import Examples, FullTask
from looseknit.training.evaluation import batches_in_order, figures_from, score_totals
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
        self._constant = [name for name in buffers_in(self.model) if name in frozen]
        if self.plan.example_privacy:  # under which a site trusts the server with nothing
            from looseknit.federated.privacy.private_stepper import require_trainable

            require_trainable(self.model)
            self._constant = buffers_in(self.model)
        self.state = state_of(self.model)
        self.layout = Layout(self.model, self.plan.is_private, self._constant)
        self._device = next(self.model.parameters()).device
        self._change = torch.empty(self.layout.size)

    def update(
        self, start: State, examples: Examples, round: int, account: Account | None = None
    ) -> Update:
        """As a client. The next call overwrites what it returns."""
        load_state(self.state, start)
        if account:
            loss = self._train_privately(examples, round, account)
        else:
            loss = self.train_as_client(examples, round)
        require_constant(self._constant, self.state, start, by_example=bool(account))
        self.layout.subtract(self.state, start, out=self._change)
        return Update(self._change, len(examples), loss)

    def train_as_client(self, examples: Examples, round: int) -> float:
        """From the weights that it has. Returns the mean loss."""
        rounds, step = self.plan.rounds, self.plan.step
        if isinstance(examples, TableExamples) and not self.plan.is_private:
            examples = examples.without_rare_categories()  # which its summary hides too
        return self._train(
            examples, round, rounds.local_epochs, step.lr, step.step_size, self._pull
        )

    def train_as_server(self, examples: Examples, round: int) -> None:
        rounds, step = self.plan.rounds, self.plan.step
        epochs = 1 if rounds.server_epochs is None else rounds.server_epochs
        size = (rounds.server_batch_size or step.batch_size) * (step.accumulate or 1)
        self._train(examples, round, epochs, rounds.server_lr or step.lr, size, pull=0.0)

    def score(self, examples: Examples) -> dict[str, float]:
        return figures_from(self.task, self.score_totals(examples))

    def score_totals(self, examples: Examples) -> dict[str, Tensor]:
        size = self.plan.rounds.eval_batch_size or self.task.scoring_batch_size
        return score_totals(
            self.task, self.model, batches_in_order(in_whole_batches(examples), size)
        )

    @property
    def _pull(self) -> float:
        rounds = self.plan.rounds
        return (rounds.mu or _DEFAULT_MU) if rounds.algorithm == "fedprox" else 0.0

    def _settings(self, lr: float | None) -> LoopSettings:
        chosen = self.plan.step.model_dump() | {"lr": lr, "epochs": self.plan.rounds.rounds}
        return LoopSettings(**chosen)

    def _begin(self, seed: int, pull: float) -> list[tuple[Tensor, Tensor]]:
        """Returns the weights that are pulled, each with where to."""
        # torch.manual_seed would format a traceback for each kind of device that is not in use.
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed_all(seed)
        self.model.train()
        return [
            (w, w.detach().clone()) for w in self.model.parameters() if pull and w.requires_grad
        ]

    def _end(self) -> None:
        self.model.zero_grad()
        self.state.update(state_of(self.model))  # a model may replace a tensor, and not change it

    def _train_privately(self, examples: Examples, round: int, account: Account) -> float:
        """It follows no seed that the server knows, not even for dropout."""
        from looseknit.federated.privacy.private_stepper import PrivateStepper, gradients_by_example
        from looseknit.federated.privacy.randomness import poisson_indices

        settings = self._settings(self.plan.step.lr).model_copy(
            update={"loss_scale": None, "precision": "fp32"}
        )
        anchors, schedule = (
            self._begin(secrets.randbits(63), self._pull),
            create_schedule(settings, 1),
        )
        reader = IndexedBatches(in_whole_batches(examples), secrets.randbits(63))
        total, seen = 0.0, 0
        with gradients_by_example(self.model):
            stepper = PrivateStepper(self.task, self.model, settings, account)
            for step in range(account.steps):
                self.before_step()
                drawn = poisson_indices(len(examples), account.rate)
                batch = next(reader.read(step, [(0, drawn)]))[1] if drawn else []
                rate = schedule.rate(round - 1 + (step + 0.5) / account.steps)
                total += stepper.noisy_step(rate, batch, anchors, self._pull)
                seen += len(drawn)
        self._end()
        return total / max(seen, 1)

    def _train(
        self, examples: Examples, round: int, epochs: int, lr: float | None, size: int, pull: float
    ) -> float:
        """Returns the mean loss. The schedule runs over all rounds, which count from 1."""
        if not epochs:
            return 0.0
        settings, seed = self._settings(lr), hash_of(self.plan.step.seed, round)
        stepper, schedule = (
            Stepper(self.model, settings, self._device),
            create_schedule(settings, 1),
        )
        loss = functools.partial(self._loss, anchors=self._begin(seed, pull), pull=pull)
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
        self._end()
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
