import os
import re
import signal
import subprocess
import sys

import lightning
import pytest
import torch
from support.commands import ROOT
from support.forked import looseknit
from support.trainers import Stream
from support.workers import Team, run_workers
from torch.utils.data import DataLoader

from looseknit import UsageError
from looseknit.integrations.lightning import GossipStrategy
from looseknit.strategies import Local

EXAMPLE = ROOT / "examples" / "lightning_digits.py"
NUMBERS = torch.arange(24.0)


class Mean(lightning.LightningModule):
    def __init__(self, dies_at=None):
        super().__init__()
        self.w, self.dies_at = torch.nn.Parameter(torch.zeros(1)), dies_at
        self.seen, self.validated = [], []

    def training_step(self, batch):
        assert not torch.distributed.is_initialized()
        if self.global_step == self.dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        self.seen += batch.tolist()
        self.log("rank", float(self.global_rank), sync_dist=True, on_step=False, on_epoch=True)
        return (self.w - batch).square().mean()

    def validation_step(self, batch):
        self.validated.append((self.w.item(), len(batch)))
        self.log("error", (self.w - batch).square().mean())
        self.log("examples", float(len(batch)), reduce_fx="sum", sync_dist=True)
        assert self.all_gather(batch).numel() == len(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def fit(rank, folder, strategy, dies_at=None):
    model, best = Mean(dies_at if rank == 0 else None), lightning.pytorch.callbacks
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy=GossipStrategy(strategy, timeout=2),
        max_epochs=3,
        num_sanity_val_steps=0,
        default_root_dir=folder,
        enable_progress_bar=False,
        callbacks=[best.EarlyStopping("error"), best.ModelCheckpoint(monitor="error")],
    )
    trainer.fit(model, DataLoader(NUMBERS, 2), DataLoader(NUMBERS, 24))
    logged = trainer.callback_metrics["rank"].item()
    assert trainer.callback_metrics["examples"] == 24
    trainer.validate(model, DataLoader(NUMBERS, 24))
    return model.w.item(), model.seen, model.validated, logged


def test_averaging_each_step_equals_one_process_on_the_joined_batches(tmp_path):
    results, w = run_workers(2, fit, tmp_path, Local(sync_every=1)), 0
    for batch in torch.tensor([seen for _, seen, _, _ in results]).split(2, dim=1):
        w -= 0.05 * 2 * (w - batch.mean().item())
    assert [result[0] for result in results] == pytest.approx([w, w])


def test_gossip_shares_the_data_and_validates_and_saves_the_mean(tmp_path):
    (w, seen, validated, logged), other = run_workers(2, fit, tmp_path, "gossip")
    assert sorted(seen[:12] + other[1][:12]) == NUMBERS.tolist()
    assert (w, validated, logged) == (other[0], other[2], 0.5)
    assert [size for _, size in validated] == [24] * 4
    (saved,) = tmp_path.rglob("*.ckpt")
    best = min((mean for mean, _ in validated), key=lambda mean: abs(mean - 11.5))
    assert torch.load(saved, weights_only=True)["state_dict"]["w"].item() == pytest.approx(best)


def test_the_others_finish_and_save_when_the_first_worker_dies(tmp_path):
    with Team(3) as team:
        one, other = (worker.result() for worker in team.start_all(fit, tmp_path, "gossip", 2)[1:])
    assert one[0] == other[0] > 5
    assert list(tmp_path.rglob("*.ckpt"))


class Pair(lightning.LightningModule):
    """Two optimizers, and a stream that is longer on worker 1."""

    def __init__(self):
        super().__init__()
        self.a, self.b = torch.nn.Parameter(torch.zeros(1)), torch.nn.Parameter(torch.zeros(1))
        self.automatic_optimization, self.validated = False, []

    def train_dataloader(self):
        return DataLoader(Stream(lambda: torch.full([6 + 3 * self.global_rank], self.global_rank)))

    def training_step(self, batch):
        for optimizer, error in zip(
            self.optimizers(), (self.a - batch, self.b + batch), strict=True
        ):
            optimizer.zero_grad()
            self.manual_backward(error.square().sum())
            optimizer.step()

    def validation_step(self, batch):
        self.validated.append((self.a.item(), self.b.item()))

    def configure_optimizers(self):
        return [torch.optim.SGD([self.a], 0.1), torch.optim.SGD([self.b], 0.1)]


def fit_pair(rank, folder):
    options = dict(default_root_dir=folder, enable_progress_bar=False, num_sanity_val_steps=0)
    trainer = lightning.Trainer(
        accelerator="cpu", strategy=GossipStrategy(), max_epochs=2, **options
    )
    trainer.fit(model := Pair(), val_dataloaders=DataLoader([0]))
    return model.validated, (model.a.item(), model.b.item())


def test_several_optimizers_all_mix_and_uneven_streams_validate_together(tmp_path):
    (validated, (a, b)), other = run_workers(2, fit_pair, tmp_path)
    assert (validated, (a, b)) == other
    assert len(validated) == 2
    assert 0.2 < a < 1  # worker 0 alone would stay at 0
    assert b == pytest.approx(-a, abs=0.05)


def test_an_object_in_a_checkpoint_is_each_workers_own_unless_it_has_changed(tmp_path):
    class Keeper(lightning.Callback):
        def __init__(self, path):
            self.path, self.loaded = path, None

        def state_dict(self):
            return {"path": self.path}

        def load_state_dict(self, state):
            self.loaded = state["path"]

    def fit_with(keeper):
        lightning.Trainer(
            **dict(accelerator="cpu", max_steps=1, logger=False, enable_checkpointing=False),
            **dict(callbacks=[keeper], strategy=GossipStrategy(run=tmp_path)),
        ).fit(Mean(), DataLoader(NUMBERS))
        return keeper.loaded

    assert [fit_with(Keeper(tmp_path)) for _ in range(2)] == [None, tmp_path]
    with pytest.raises(UsageError, match=r"\['path'\] has changed in training"):
        fit_with(Keeper(tmp_path / "other"))


def test_a_broadcast_that_cannot_be_made_is_refused():
    strategy = GossipStrategy()
    with pytest.raises(UsageError, match="only from the leader"):
        strategy.broadcast(1, src=1)
    strategy._member.begin_setup()
    try:
        with pytest.raises(UsageError, match="cannot send each other a set"):
            strategy.broadcast({1})
    finally:
        strategy._member.end_setup()


@pytest.mark.parametrize("started_by", ["looseknit", "lightning"])
def test_the_example(tmp_path, started_by):
    if started_by == "looseknit":
        output = looseknit("launch", "--workers=2", EXAMPLE, cwd=tmp_path).stdout
    else:
        script = EXAMPLE.read_text().replace("Trainer(", "Trainer(accelerator='cpu', devices=2, ")
        script = script.replace("max_epochs=8", "max_epochs=4")
        (tmp_path / "a.py").write_text(f"{script}assert trainer.global_step == 4 * 45\n")
        output = subprocess.check_output([sys.executable, "a.py"], cwd=tmp_path, text=True)
    (accuracy,) = re.findall(r"accuracy (\S+)", output)
    assert float(accuracy) > 0.9
