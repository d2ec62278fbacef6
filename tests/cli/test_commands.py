import csv
import json
import os
import pty
import shutil
import subprocess
import sys

import pytest
from support import commands
from support.cases import usually
from support.forked import looseknit
from support.pictures import colour_folders
from support.workers import STRATEGIES, free_port, run_workers

from looseknit.cli import main


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def command(rank, *arguments):
    return main([str(argument) for argument in arguments])


def test_train_then_evaluate_and_predict_from_a_copy(tmp_path, device):
    run, copy = tmp_path / "run", tmp_path / "copy"
    options = ["--workers", 2, "--epochs", 4, "--device", device, "--json"]
    trained = commands.looseknit("train", "image", "digits", "--out", run, *options)
    summary = json.loads(trained.stdout)
    assert summary["accuracy"] > 0.95
    assert summary == json.loads((run / "summary.json").read_text())
    assert len((run / "metrics.jsonl").read_text().splitlines()) == 4
    assert trained.stderr.splitlines()[-1].endswith(str(run / "model.safetensors"))
    assert "\x1b" not in trained.stderr

    shutil.move(run, copy)
    scores = json.loads(looseknit("evaluate", copy, "digits", "--json").stdout)
    assert scores == pytest.approx({name: summary[name] for name in scores}, rel=1e-3)
    assert (scores["examples"], scores["accuracy"]) == (360, summary["accuracy"])

    from sklearn.datasets import load_digits

    assert command(0, "predict", copy, "digits", "--out", tmp_path / "a.csv") == 0
    guesses = [int(row["prediction"]) for row in rows_of(tmp_path / "a.csv")]
    assert (load_digits().target[::5] == guesses).mean() == scores["accuracy"]


@pytest.mark.parametrize("strategy", usually(STRATEGIES, "gossip", "sgp", "allreduce"))
def test_every_strategy_trains_and_scores_every_example_once(tmp_path, strategy, device):
    colour_folders(tmp_path / "data" / "train", count=21)
    colour_folders(tmp_path / "data" / "val", count=1, names=("red", "green"))
    options = ["--strategy", strategy, "--epochs", 6, "--batch-size", 4, "--lr", 0.003]
    arguments = ["train", "image", tmp_path / "data", "--out", tmp_path, "--device", device]
    assert run_workers(3, command, *arguments, *options) == [0, 0, 0]
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert [summary[name] for name in ("examples", "accuracy", "top5")] == [2, 1, 1]


def test_the_command_runs_under_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", "looseknit"]
    arguments = ["train", "image", "digits", "--epochs=3", "--out", tmp_path, "--json"]
    summary = json.loads(subprocess.check_output(torchrun + arguments, timeout=240))
    assert summary["workers"] == 2
    assert summary["accuracy"] > 0.9


def test_the_imagenet_recipe_runs_on_streamed_images(tmp_path, device):
    data = colour_folders(tmp_path / "data", count=2, size=(50, 70))
    options = ["--config=imagenet", "--image-size=32", "--epochs=1", "--warmup-epochs=0.5"]
    assert command(0, "train", "image", data, "--out", tmp_path, "--device", device, *options) == 0
    assert json.loads((tmp_path / "config.json").read_text())["task"]["model"] == "resnet50"


def test_predictions_keep_their_order_and_stay_text(tmp_path):
    data = colour_folders(tmp_path / "data", names=("=1+1", 'a,"b"'))
    assert command(0, "train", "image", data, "--out", tmp_path, "--batch-size=4", "--lr=.003") == 0
    inputs = [data / 'a,"b"' / "1.png", data / "=1+1"]
    assert command(0, "predict", tmp_path, *inputs, "--out", tmp_path / "a.csv") == 0
    rows = rows_of(tmp_path / "a.csv")
    assert [row["prediction"] for row in rows] == ['a,"b"'] + ["'=1+1"] * 8
    assert rows[0]["input"] == str(inputs[0])

    (data / "=1+1" / "7.png").write_text("broken")
    assert command(0, "predict", tmp_path, *inputs, "--out", tmp_path / "a.csv") == 2
    assert rows_of(tmp_path / "a.csv") == rows


def test_a_mistake_that_one_worker_finds_is_one_message(tmp_path):
    data = colour_folders(tmp_path / "data" / "train").parent
    broken = colour_folders(data / "val") / "red" / "2.jpg"
    broken.write_text("broken")
    result = looseknit("train", "image", data, "--out", tmp_path, "--workers", 3, code=2)
    errors = [line for line in result.stderr.splitlines() if line.startswith("looseknit:")]
    assert len(errors) == 1
    assert str(broken) in errors[0]
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--epoch 3", "--epochs"),
        ("--epochs 0", "--epochs"),
        ("--lr fast", "--lr"),
        ("--workers 0", "--workers"),
        ("--model vit", "resnet18"),
        ("--strategy ddp", "allreduce"),
        ("--optimizer adamm", 'Did you mean "adamw"'),
        ("--config imagnet", 'Did you mean "imagenet"'),
        ("--peers 2", "--peers has no effect on gossip"),
        ("--optimizer adamw --momentum 0.5", "--momentum has no effect"),
        ("--warmup-epochs 10", "--warmup-epochs"),
        ("--device cuda:63", "--device cpu"),
        ("--config nothing.toml", "nothing.toml"),
    ],
)
def test_a_wrong_option_exits_2_and_writes_nothing(tmp_path, capsys, options, words):
    assert command(0, "train", "image", "digits", "--out", tmp_path / "a", *options.split()) == 2
    assert words in capsys.readouterr().err
    assert not (tmp_path / "a").exists()


def test_divergence_exits_1_and_leaves_no_model(tmp_path, capsys):
    assert command(0, "train", "image", "digits", "--out", tmp_path, "--lr=1e30") == 1
    assert "Lower --lr" in capsys.readouterr().err
    assert not (tmp_path / "model.safetensors").exists()


def test_a_run_is_replaced_only_when_asked_and_one_seed_gives_one_model(tmp_path):
    arguments = ["train", "image", "digits", "--out", tmp_path, "--epochs=1", "--device=cpu"]
    assert command(0, *arguments) == 0
    first = (tmp_path / "model.safetensors").read_bytes()
    assert command(0, *arguments) == 2
    assert command(0, *arguments, "--overwrite") == 0
    assert (tmp_path / "model.safetensors").read_bytes() == first


def test_a_terminal_gets_a_bar_with_the_time_left(tmp_path):
    ours, theirs = pty.openpty()
    arguments = ["-m", "looseknit", "train", "image", "digits", "--out", tmp_path, "--epochs=3"]
    environment, screen = os.environ | {"TERM": "xterm"}, b""
    with subprocess.Popen([sys.executable, *arguments], stderr=theirs, env=environment):
        os.close(theirs)
        while b"The model is in" not in screen:
            screen += os.read(ours, 4096)
    os.close(ours)
    assert "━" in screen.decode()
    assert b"left" in screen


def test_help_loads_neither_torch_nor_numba():
    code = """
import sys, looseknit.cli
looseknit.cli.main(["--help"])
assert not {"pydantic", "fsspec"} & set(sys.modules)
looseknit.cli.main(["train", "fm", "--help"])
assert "looseknit.training.settings" not in sys.modules
looseknit.cli.main(["train", "image", "--help"])
assert not {"torch", "numba"} & set(sys.modules)
"""
    assert "--strategy" in subprocess.check_output([sys.executable, "-c", code], text=True)
