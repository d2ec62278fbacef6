"""A script goes on only with its own run, and workers train together only on the same data."""

import itertools
import random
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from support.workers import outcomes
from torch import nn
from torch.utils.data import Subset, TensorDataset

import looseknit
from looseknit import UsageError
from looseknit.job.data.fingerprint import fingerprint, mismatches

X = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))
Y = torch.arange(24) % 3


class CrashError(Exception):
    pass


@dataclass(frozen=True)
class Script:
    run: Path | None
    rate: float = 0.1
    gamma: float = 0.5
    shift: int = 0
    rows: range = range(20)
    batch_size: int = 4
    epochs: int = 3
    strategy: str = "gossip"
    note: str = ""
    last: type = nn.Identity
    ends_in: int | None = None
    saves: bool = False

    def __call__(self):
        """Returns the epochs that it trained."""
        model, trained = nn.Sequential(nn.Linear(3, 3), self.last()), []
        optimizer = torch.optim.SGD(model.parameters(), self.rate)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, self.gamma)
        options = dict(run=self.run, state={"schedule": schedule}, settings={"note": self.note})
        with looseknit.distribute(model, optimizer, self.strategy, **options) as job:
            data = Subset(TensorDataset(X, (Y + self.shift) % 3), self.rows)
            loader = job.loader(data, self.batch_size)
            for epoch in job.epochs(self.epochs):
                if self.saves:  # as Transformers' save_pretrained does
                    (self.run / "config.json").write_text('{"model_type": "bert"}')
                    safetensors.torch.save_file({"best": X}, self.run / "model.safetensors")
                if epoch == self.ends_in:
                    raise CrashError
                for x, y in loader:
                    nn.functional.cross_entropy(job.model(x), y).backward()
                    optimizer.step()
                schedule.step()
                trained.append(epoch)
        return trained


def interrupt(script, epoch=2):
    with pytest.raises(CrashError):
        replace(script, ends_in=epoch)()


def contents(folder):
    kept = [*folder.glob("model*"), *folder.glob("checkpoints/*/*")]
    return {file: file.read_bytes() for file in kept}


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(
    ("change", "words", "may_go_on"),
    [
        ({"rate": 0.2}, "lr of group 0: 0.1 in the run; 0.2 here", False),
        ({"gamma": 0.9}, "gamma of schedule", False),
        ({"note": "b"}, "setting note", False),
        ({"shift": 1}, r"the examples\[1\]", False),
        ({"rows": range(4, 24)}, "the split", False),
        ({"epochs": 1}, "more epochs", False),
        ({"batch_size": 2}, r"batch_size \(2 and 4\)", True),
        ({"last": nn.Tanh}, "the layers", True),
        ({"strategy": "sgp"}, "the strategy", True),
    ],
)
def test_a_changed_script_is_refused_and_changes_nothing(
    tmp_path, finished, change, words, may_go_on
):
    script = Script(tmp_path)
    script() if finished else interrupt(script)
    if may_go_on and not finished:
        assert replace(script, **change)() == [2]
        return
    before = contents(tmp_path)
    with pytest.raises(UsageError, match=words):
        replace(script, **change)()
    assert contents(tmp_path) == before
    assert script() == ([] if finished else [2])


def test_a_finished_run_can_be_given_more_epochs(tmp_path):
    Script(tmp_path)()
    before = (tmp_path / "model.safetensors").read_bytes()
    assert Script(tmp_path, epochs=4)() == [3]
    assert (tmp_path / "model.safetensors").read_bytes() != before


def test_a_loop_that_counts_nothing_is_not_trained_twice_and_its_own_files_stay(tmp_path):
    def script():
        (tmp_path / "config.json").write_text("mine")
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with looseknit.distribute(model, optimizer, run=tmp_path):
            optimizer.step()
            for name in ("summary.json", "metrics.jsonl"):
                (tmp_path / name).write_text('{"mine": 1}\n')

    script()
    with pytest.raises(UsageError, match="all over again"):
        script()
    assert sum("mine" in file.read_text() for file in tmp_path.glob("*.json*")) == 3


def test_a_finished_model_without_checkpoints_is_not_replaced(tmp_path):
    Script(tmp_path)()
    shutil.rmtree(tmp_path / "checkpoints")
    before = contents(tmp_path)
    with pytest.raises(UsageError, match="finished run"):
        Script(tmp_path)()
    assert contents(tmp_path) == before


@pytest.mark.parametrize("epoch", [0, 2])
def test_a_model_that_the_script_saves_there_neither_ends_the_run_nor_is_lost(tmp_path, epoch):
    interrupt(Script(tmp_path, saves=True), epoch)
    assert Script(tmp_path)() == list(range(epoch, 3))
    assert "bert" in (tmp_path / "config.json").read_text()
    models = [set(safetensors.torch.load_file(file)) for file in sorted(tmp_path.glob("model*"))]
    assert models == [{"best"}, {"0.weight", "0.bias"}]


def test_another_runs_checkpoint_is_refused_and_a_lost_identity_is_found_again(tmp_path):
    interrupt(Script(tmp_path / "a"), 1), interrupt(Script(tmp_path / "b"), 2)
    shutil.copytree(tmp_path / "b/checkpoints", tmp_path / "a/checkpoints", dirs_exist_ok=True)
    with pytest.raises(UsageError, match="belongs to another run"):
        Script(tmp_path / "a")()
    (tmp_path / "b/identity.json").unlink()
    assert Script(tmp_path / "b")() == [2]


def each_its_own(rank, *scripts):
    return scripts[rank]()


def test_disks_that_hold_different_runs_are_refused_and_left_alone(tmp_path):
    scripts = [Script(tmp_path / name) for name in "ab"]
    interrupt(scripts[0]), interrupt(scripts[1], 1)
    before = [contents(script.run) for script in scripts]
    for error in outcomes(2, each_its_own, *scripts):
        assert "hold different runs" in str(error)
    assert [contents(script.run) for script in scripts] == before


@pytest.mark.parametrize("change", [{"shift": 1}, {"rows": range(4, 24)}])
def test_workers_with_different_data_are_refused_before_any_step(tmp_path, change):
    for error in outcomes(2, each_its_own, Script(tmp_path), Script(tmp_path, **change)):
        assert isinstance(error, UsageError) and "different data" in str(error)
    assert not contents(tmp_path)


class Pictures:
    """Read as a user's dataset is: decoded, augmented at random, and with its path."""

    def __init__(self, root="/data", noise=0, scale=1, first=0, label=0, own_chance=False):
        vars(self).update(locals())

    def __len__(self):
        return 200

    def __getitem__(self, index):
        pixels = np.random.default_rng(self.first + index).integers(9, 120, (12, 12, 3))
        pixels = pixels * self.scale + self.noise * (pixels % 7 == 0) + random.randint(0, 5)
        if self.own_chance:
            pixels = np.random.default_rng().permutation(pixels)
        image = Image.fromarray(pixels.astype(np.uint8))
        return {
            "image": image,
            "label": (index + self.label) % 5,
            "path": f"{self.root}/{index}.png",
        }


@pytest.mark.parametrize(
    ("other", "differing"),
    [
        ({}, None),
        ({"root": "/mnt/other"}, None),
        ({"noise": 1}, None),
        ({"own_chance": True}, None),
        ({"scale": 2}, "image"),
        ({"first": 1}, "image"),
        ({"label": 1}, "label"),
    ],
)
def test_a_fingerprint_tells_other_data_from_another_host(other, differing):
    ours, theirs = (fingerprint(data, {}) for data in (Pictures(), Pictures(**other)))
    assert mismatches(ours, theirs) == [f"the examples[{differing!r}]"] * bool(differing)


def table(seed):
    numbers = torch.randn(99, 3, generator=torch.manual_seed(seed))
    return numbers * torch.tensor([0, 1, 1]) + torch.tensor([2020, 290, 0])


@pytest.mark.parametrize(
    "make",
    [
        table,
        lambda seed: list(table(seed)),
        lambda seed: table(0) * (1 + seed * torch.tensor([0, 0, 1])),
        lambda seed: [f"text {seed}</s>"],
        lambda seed: [bytes([seed])],
        lambda seed: np.array([str(seed)]),
        lambda seed: [SimpleNamespace(x=seed)],
        lambda seed: Subset({"a": 0, "b": 0}, ["ab"[seed]]),
        lambda seed: Subset(Subset(X, torch.arange(9)[:, None]), [seed]),
        lambda seed: TensorDataset(torch.eye(2 + seed).to_sparse()),
    ],
)
def test_other_data_of_any_kind_has_another_fingerprint(make):
    first, again, other = (fingerprint(make(seed), {}) for seed in (0, 0, 1))
    assert mismatches(first, other) and not mismatches(first, again)


def test_one_changed_label_among_many_in_memory_is_found():
    labels = torch.zeros(50_000, dtype=torch.long)
    prints = [fingerprint(TensorDataset(labels), {})]
    for row in random.Random(0).sample(range(len(labels)), 4):
        labels[row] = 1
        prints.append(fingerprint(TensorDataset(labels), {}))
    assert all(itertools.starmap(mismatches, itertools.combinations(prints, 2)))
