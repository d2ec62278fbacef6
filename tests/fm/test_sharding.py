"""The mathematics of several workers. `test_workers.py` has them as processes."""

import json

import numpy as np
import pytest
import safetensors.numpy
from support.sparse import (
    assert_same_model,
    clicks,
    command,
    metrics,
    predictions,
    train,
    write_dealt,
    write_libsvm,
)
from support.teams import on_team, team_command

from looseknit import UsageError
from looseknit.fm.command import Command
from looseknit.fm.data.sources import Sources
from looseknit.fm.model import Model
from looseknit.fm.saving import Saver
from looseknit.fm.sharded.engine import ShardedEngine

IN_ORDER = ["--no-shuffle", "--val-share=0", "--epochs=2"]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr("looseknit.files.chunks.CHUNK_BYTES", 5000)
    return write_libsvm(tmp_path / "clicks.svm", *clicks(1200))


@pytest.mark.parametrize(
    ("sizes", "dim"),
    [([300, 300], 16), ([330, 0, 95], 5), ([0, 40, 200, 7, 120], 20), ([90, 60], 0)],
)
def test_with_no_delay_workers_are_one_worker_on_the_joined_batches(
    tmp_path, monkeypatch, together, sizes, dim
):
    monkeypatch.setattr("looseknit.fm.data.tally.RowTally.mean_weight", 1.0)  # despite the fillers
    parts, joined = write_dealt(tmp_path, sizes, batch_size=20)
    options = [*IN_ORDER, "--dim", dim, *["--v-lr=0.05"] * bool(dim)]
    one = train(tmp_path / "one", joined, *options, "--batch-size", 20 * len(sizes))
    many = together(
        len(sizes), tmp_path / "many", *parts, *options, "--batch-size=20", "--max-delay=0"
    )
    assert_same_model(one, many, features=61)


@pytest.mark.parametrize("solver", ["lbfgs", "bcd"])
@pytest.mark.parametrize("size", [2, 9])
def test_the_batch_solvers_take_the_steps_of_one_worker(tmp_path, together, data, solver, size):
    options = [data, "--solver", solver, "--epochs=4"]
    one, many = train(tmp_path / "one", *options), together(size, tmp_path / "many", *options)
    for figure in ("objective", "auc", "logloss"):
        assert metrics(many, figure) == pytest.approx(metrics(one, figure), rel=1e-5)
    assert_same_model(one, many, features=60)


def test_no_file_of_a_checkpoint_has_anothers_features(tmp_path, together, data):
    run = together(3, tmp_path / "run", data, "--epochs=1", "--batch-size=50")
    pieces = [safetensors.numpy.load_file(file) for file in run.glob("checkpoints/*/*-model-*")]
    assert sorted(np.concatenate([piece["ids"] for piece in pieces])) == list(range(60))
    assert max(len(piece["ids"]) for piece in pieces) < 30


@pytest.mark.parametrize(("before", "after"), [(3, 3), (3, 2), (1, 4), (2, 1)])
def test_any_number_of_workers_resume(tmp_path, monkeypatch, together, data, before, after):
    options = [data, "--batch-size=9999", "--max-delay=0", "--epochs=6", "--checkpoint-epochs=1"]
    whole, pause = train(tmp_path / "whole", *options), Saver.pause

    def die_after_three(saver, epoch=None):
        pause(saver, epoch)
        if epoch == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Saver, "pause", die_after_three)
        arguments = ["train", "fm", *options, "--out", run := tmp_path / "run"]
        assert team_command(patch, before, *arguments) == [130] * before
    assert team_command(monkeypatch, after, "resume", run, "--workers", after) == [0] * after
    assert metrics(run, "epoch") == list(range(1, 7))
    assert_same_model(run, whole, features=60)


def test_any_number_of_workers_score_and_predict(tmp_path, monkeypatch, data, capsys):
    run, out = train(tmp_path / "run", data), tmp_path / "out.csv"
    assert team_command(monkeypatch, 3, "predict", run, data, "--out", out) == [0] * 3
    np.testing.assert_allclose(np.loadtxt(out, skiprows=1), predictions(run, data), atol=1e-6)
    command("evaluate", run, data, "--json")
    assert team_command(monkeypatch, 4, "evaluate", run, data, "--json") == [0] * 4
    one, four = map(json.loads, capsys.readouterr().out.splitlines())
    assert four == pytest.approx(one)


def test_bad_rows_are_counted_over_all_workers(tmp_path, monkeypatch, data, capsys):
    data.write_text(f"1 x\n{data.read_text()}1 y\n")
    arguments = ["train", "fm", data, "--out", tmp_path / "run", "--max-bad-rows=1"]
    assert team_command(monkeypatch, 2, *arguments) == [2, 2]
    assert "line 1:" in capsys.readouterr().err


def test_hosts_whose_files_differ_are_refused(tmp_path):
    for rank in range(2):
        (tmp_path / f"{rank}.svm").write_text(f"{rank} 1:1\n")

    def find(team):
        command = Command(data=[str(tmp_path / f"{team.rank}.svm")])
        with pytest.raises(UsageError, match="differs between the workers"):
            Sources.find(command, tmp_path, None, ShardedEngine(Model(0), 1, team, None))

    on_team(2, find)


def test_overwrite_and_a_damaged_model_lose_nothing(tmp_path, monkeypatch, data, capsys):
    train, model = (
        ["train", "fm", data, "--out", tmp_path / "run"],
        tmp_path / "run/model.safetensors",
    )
    command(*train, "--dim=2")
    old = model.read_bytes()
    command(*train, "--overwrite", "--lr=1e30", "--v-lr=1e30", code=1)
    assert model.read_bytes() == old
    assert team_command(monkeypatch, 2, *train, "--overwrite", "--dim=3") == [0, 0]
    new = model.read_bytes()
    assert safetensors.numpy.load(new)["V"].shape[1] == 3
    model.write_bytes(new[:-8] + bytes(8))
    command("evaluate", tmp_path / "run", data, code=2)
    assert "looseknit resume" in capsys.readouterr().err
    assert team_command(monkeypatch, 2, "resume", tmp_path / "run", "--workers=2") == [0, 0]
    assert model.read_bytes() == new


def test_workers_exchange_arrays_of_any_length():
    def part(source, target):
        return np.full((source * target * 40, 2), source + target / 10)

    def work(team):
        received = team.exchange([part(team.rank, peer) for peer in range(4)])
        return all(np.array_equal(got, part(n, team.rank)) for n, got in enumerate(received))

    assert on_team(4, work) == [True] * 4
