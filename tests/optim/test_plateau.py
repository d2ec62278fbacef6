import itertools

import pytest
from support.commands import ROOT
from support.federation import write_rows
from support.sparse import command, metrics

from looseknit.training.stepper import Stepper


def test_the_rate_halves_after_each_epoch_whose_loss_rose(tmp_path, monkeypatch):
    rates, step = [], Stepper.step
    monkeypatch.setattr(Stepper, "step", lambda *given: rates.append(given[2]) or step(*given))
    data, task = write_rows(tmp_path / "a.txt", 32, seed=0), ROOT / "examples/own_task.py:Rows"
    options = "--optimizer=momentum-rmsprop --lr=2 --schedule=plateau --warmup-share=0 --epochs=20"
    command("train", task, data, *options.split(), "--out", tmp_path / "run")
    rises = [b > a for a, b in itertools.pairwise(metrics(tmp_path / "run", "train_loss"))]
    assert 2 <= sum(rises) < 19
    assert rates == pytest.approx([2 / 2 ** sum(rises[: max(epoch - 1, 0)]) for epoch in range(20)])
