"""One small training, written for Lightning and for Transformers, that notes all it does.

A weight is drawn to the numbers from 0 to 23, by SGD with momentum at a rate that falls to 0.
"""

import json
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset

from looseknit.integrations.lightning import GossipStrategy
from looseknit.integrations.transformers import GossipTrainer

NUMBERS, RATE = torch.arange(24.0), 0.02


class Step(NamedTuple):
    """As it began."""

    number: int
    rate: float
    w: float
    momentum: float
    batch: list[float]


class Outcome(NamedTuple):
    w: float
    w_at_end: float
    """As callbacks saw it."""
    steps: int
    validations: int
    """By a callback's own count."""
    tokens: int | None = None


@dataclass(frozen=True)
class Plan:
    folder: Path
    steps: int = 16
    options: dict | None = field(default_factory=dict)
    """For looseknit. With None, the library trains by itself."""
    streams: bool = False
    batch_size: int = 2
    accumulation: int = 1
    every: int = 4
    """Steps between validations, and between the library's checkpoints."""
    resumes: bool = False
    signals: dict = field(default_factory=dict)
    """That a worker sends itself, by rank and step."""
    dawdles_until: Path | None = None

    def taken(self, rank):
        file = self.folder / f"steps-{rank}"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [Step(*json.loads(line)) for line in lines]

    def note(self, rank, number, optimizer, batch):
        (group,) = optimizer.param_groups
        (w,) = group["params"]
        momentum = float(optimizer.state.get(w, {}).get("momentum_buffer", 0))
        with (self.folder / f"steps-{rank}").open("a") as file:
            print(json.dumps([number, group["lr"], w.item(), momentum, batch.tolist()]), file=file)
        if (rank, number) in self.signals:
            os.kill(os.getpid(), self.signals.pop((rank, number)))
        if self.dawdles_until and not self.dawdles_until.exists():
            time.sleep(0.15)

    def optimizers(self, model):
        optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.5)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / self.steps)


class Stream(IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return iter(self.examples())


def with_lightning(rank, plan):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.w, self.validations = torch.nn.Parameter(torch.zeros(1)), 0

        def train_dataloader(self):
            share, size = self.trainer.global_rank, plan.batch_size
            own = NUMBERS.view(-1, size)[share :: self.trainer.world_size].flatten()
            if plan.streams:
                return DataLoader(Stream(lambda: own), size)
            return DataLoader(NUMBERS, size, shuffle=True)

        def training_step(self, batch):
            plan.note(rank, self.global_step, self.trainer.optimizers[0], batch)
            return (self.w - batch).square().mean()

        def validation_step(self, batch):
            self.validations += not self.trainer.sanity_checking
            self.log("eval_loss", (self.w - batch).square().mean())

        def on_save_checkpoint(self, checkpoint):
            checkpoint["validations"] = self.validations

        def on_load_checkpoint(self, checkpoint):
            self.validations = checkpoint["validations"]

        def on_train_end(self):
            self.w_at_end = self.w.item()

        def configure_optimizers(self):
            optimizer, scheduler = plan.optimizers(self)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    plan.folder.mkdir(exist_ok=True)
    saving = ModelCheckpoint(plan.folder, save_last=True, enable_version_counter=False)
    trainer = lightning.Trainer(
        **dict(accelerator="cpu", default_root_dir=plan.folder, callbacks=[saving], logger=False),
        **dict(max_steps=plan.steps, accumulate_grad_batches=plan.accumulation),
        **dict(val_check_interval=plan.every * plan.accumulation, check_val_every_n_epoch=None),
        **dict(enable_progress_bar=False, enable_model_summary=False),
        strategy="auto" if plan.options is None else GossipStrategy(**plan.options),
    )
    model, last = Model(), "last" if plan.resumes else None
    trainer.fit(model, val_dataloaders=DataLoader(NUMBERS, 24), ckpt_path=last)
    return Outcome(model.w.item(), model.w_at_end, trainer.global_step, model.validations)


def with_transformers(rank, plan):
    class Model(torch.nn.Module):
        main_input_name = "x"

        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.zeros(1))

        def forward(self, x, return_loss=True):
            assert not torch.distributed.is_initialized()
            if self.training:
                plan.note(rank, trainer.state.global_step, optimizers[0], x)
            return {"loss": (self.w - x).square().mean()}

    class End(transformers.TrainerCallback):
        def on_train_end(self, *_, **__):
            model.w_at_end = model.w.item()

    plan.folder.mkdir(exist_ok=True)
    arguments = transformers.TrainingArguments(
        str(plan.folder),
        **dict(use_cpu=True, max_grad_norm=0, disable_tqdm=True, max_steps=plan.steps),
        **dict(eval_strategy="steps", eval_steps=plan.every, save_steps=plan.every),
        **dict(per_device_eval_batch_size=24, include_num_input_tokens_seen="all"),
        per_device_train_batch_size=plan.batch_size,
        gradient_accumulation_steps=plan.accumulation,
    )
    model, examples = Model(), [{"x": x} for x in NUMBERS]
    trainer = (transformers.Trainer if plan.options is None else GossipTrainer)(
        *(model, arguments),
        **dict(eval_dataset=examples, callbacks=[End], **plan.options or {}),
        train_dataset=Stream(lambda: examples) if plan.streams else examples,
        optimizers=(optimizers := plan.optimizers(model)),
    )
    trainer.train(plan.resumes)
    state = trainer.state
    validations = sum("eval_loss" in entry for entry in state.log_history)
    tokens = state.num_input_tokens_seen
    return Outcome(model.w.item(), model.w_at_end, state.global_step, validations, tokens)
