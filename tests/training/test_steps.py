"""--steps, --val-every and --accumulate, which serve every task."""

import json
import random
import re
import shutil

import pytest
import safetensors.torch
import torch
from support.commands import ROOT
from support.federation import write_rows
from support.sparse import command, metrics, summary

from looseknit.training.stretches import Stretch, shuffled


@pytest.fixture
def rows(tmp_path):
    return [f"{ROOT}/examples/own_task.py:Rows", write_rows(tmp_path / "a.txt", 50, seed=0)]


def weights(run):
    return safetensors.torch.load_file(run / "model.safetensors")


def test_a_shuffle_is_a_permutation():
    for seed, count in enumerate([1, 2, 3, 4, 5, 16, 17, *random.Random(0).sample(range(300), 9)]):
        assert sorted(shuffled(place, count, seed) for place in range(count)) == list(range(count))


def test_each_pass_has_every_example_once_in_an_order_of_its_own():
    drawn = list(Stretch(range(200), range(400), seed=0))
    assert sorted(drawn[:200]) == sorted(drawn[200:]) == list(range(200))
    assert torch.tensor([drawn[:200], drawn[200:], range(200)]).corrcoef().triu(1).abs().max() < 0.2


@pytest.mark.parametrize(
    ("options", "scored"),
    [
        (["--steps=3"], [3]),
        (["--steps=23", "--val-every=10"], [10, 20, 23]),
        (["--epochs=3", "--val-every=2"], [4, 6]),
        (["--epochs=3", "--val-every=0"], [6]),
    ],
)
def test_scores_come_after_the_steps_that_were_asked_for(rows, tmp_path, options, scored):
    command("train", *rows, "--val", rows[1], *options, "--out", run := tmp_path / "run")
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    assert [line["step"] for line in lines if "accuracy" in line] == scored
    assert summary(run)["step"] == scored[-1]


def test_steps_resume_from_any_checkpoint_to_the_same_model(rows, tmp_path):
    options = ["train", *rows, "--steps=60", "--checkpoint-seconds=1e-9", "--out", run := tmp_path]
    command(*options)
    whole, losses = weights(run), metrics(run, "train_loss")
    (run / "model.safetensors").unlink()
    for later in sorted((run / "checkpoints").iterdir())[1:]:
        shutil.rmtree(later)
    command(*options)
    torch.testing.assert_close(weights(run), whole, rtol=0, atol=0)
    assert metrics(run, "train_loss") == losses


@pytest.mark.parametrize(
    "way", [["train", "--epochs=2"], ["train", "--steps=4"], ["fed", "simulate", "--clients=2"]]
)
def test_accumulated_batches_are_one_large_batch(rows, tmp_path, way):
    source = (ROOT / "examples/own_task.py").read_text()
    (task := tmp_path / "plain.py").write_text(source.replace("BatchNorm1d", "LayerNorm"))
    way = [*way[:-1], f"{task}:Rows", rows[1], way[-1]]
    command(*way, "--batch-size=12", "--out", tmp_path / "one")
    command(*way, "--batch-size=4", "--accumulate=3", "--out", tmp_path / "parts")
    torch.testing.assert_close(weights(tmp_path / "parts"), weights(tmp_path / "one"))


@pytest.mark.parametrize(
    "options",
    [
        "--steps=5 --epochs=2",
        "--steps=5 --warmup-epochs=1",
        "--steps=5 --strategy=sgp --peers=0:1,2:2",
        "--val-every=2",
    ],
)
def test_an_option_that_would_be_ignored_is_refused(rows, tmp_path, capsys, options):
    command("train", *rows, *options.split(), "--out", tmp_path / "run", code=2)
    assert re.search(
        f"{options.split()[-1].split('=')[0]} .*has no effect", capsys.readouterr().err
    )
