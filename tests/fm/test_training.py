import gzip
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from sklearn.metrics import log_loss, roc_auc_score
from support.forked import Command
from support.sparse import (
    clicks,
    command,
    dense_model,
    margins,
    metrics,
    model_bytes,
    predictions,
    sigmoid,
    summary,
    train,
    write_libsvm,
)
from support.workers import wait_until

from looseknit.errors import UsageError
from looseknit.fm import checkpoints
from looseknit.fm.saving import Saver

FORMATS = Path(__file__).with_name("formats")
ALL_EPOCHS = ["--early-stopping=0"]


@pytest.fixture
def data(tmp_path):
    return write_libsvm(tmp_path / "clicks.svm", *clicks())


def interrupt(monkeypatch, at_pause):
    """As a kill would, straight after a checkpoint."""
    pause, calls = Saver.pause, iter(range(10**6))

    def pause_or_die(saver, *arguments):
        pause(saver, *arguments)
        if next(calls) == at_pause:
            raise KeyboardInterrupt

    monkeypatch.setattr(Saver, "pause", pause_or_die)


def test_scores_and_predictions_follow_from_the_saved_weights(tmp_path, data, capsys):
    run, (X, y) = train(tmp_path / "run", data), clicks(500, seed=1)
    weights = np.random.default_rng(0).integers(1, 4, 500)
    test = write_libsvm(tmp_path / "test.svm", X, y, weights)
    shutil.rmtree(run / "checkpoints")
    expected = sigmoid(margins(X, *dense_model(run, X.shape[1])))
    np.testing.assert_allclose(predictions(run, test), expected, atol=1e-6)
    command("evaluate", run, test, "--json")
    scores = json.loads(capsys.readouterr().out)
    assert scores["examples"] == 500
    assert scores["auc"] == pytest.approx(roc_auc_score(y, expected, sample_weight=weights))
    assert scores["logloss"] == pytest.approx(log_loss(y, expected, sample_weight=weights))


def test_amounts_in_any_units_are_learnt_with_defaults(tmp_path):
    X = np.random.default_rng(0).uniform(0, 1, (3000, 3)) * [1, 500, 1e6]
    y = 2e4 + X @ [3000, 8, -0.005]
    run = train(tmp_path / "run", data := write_libsvm(tmp_path / "a.svm", X, y))
    assert summary(run)["rmse"] < 0.05 * y.std()
    np.testing.assert_allclose(predictions(run, data), margins(X, *dense_model(run, 3)), rtol=1e-4)


def test_any_id_is_kept_and_empty_entries_are_left_out(tmp_path):
    (data := tmp_path / "a.svm").write_text(f"1 {2**64 - 1}:1\n0 0:1\n" * 30 + "1 5:1\n")
    tensors = safetensors.numpy.load(
        model_bytes(train(tmp_path / "run", data, "--l1=1", "--epochs=1"))
    )
    assert tensors["ids"].tolist() == tensors["V_ids"].tolist() == [0, 2**64 - 1]
    assert tensors["w"][0] < 0 < tensors["w"][1]


def test_one_thread_and_one_seed_give_one_model(tmp_path, data):
    runs = [train(tmp_path / str(n), data, "--seed", seed) for n, seed in enumerate([1, 1, 2])]
    assert model_bytes(runs[0]) == model_bytes(runs[1]) != model_bytes(runs[2])


@pytest.mark.parametrize("solver", ["sgd", "lbfgs", "bcd"])
def test_threads_learn_as_well_as_one(tmp_path, monkeypatch, data, solver):
    monkeypatch.setattr("looseknit.fm.engine._ROWS_A_THREAD", 100)
    monkeypatch.setattr("looseknit.fm.solvers.bcd._ENTRIES_A_THREAD", 100)
    one = train(tmp_path / "one", data, "--solver", solver)
    command("train", "fm", data, "--solver", solver, "--threads=3", "--out", tmp_path / "three")
    assert summary(tmp_path / "three")["logloss"] == pytest.approx(
        summary(one)["logloss"], abs=0.03
    )


def test_threads_with_no_delay_take_turns(tmp_path, monkeypatch, data):
    monkeypatch.setattr("looseknit.fm.engine._ROWS_A_THREAD", 100)
    command("train", "fm", data, "--threads=3", "--max-delay=0", "--out", tmp_path / "three")
    assert model_bytes(tmp_path / "three") == model_bytes(train(tmp_path / "one", data))


def test_files_folders_and_patterns_give_the_same_rows(tmp_path, data):
    lines = data.read_bytes().splitlines(keepends=True)
    (days := tmp_path / "days").mkdir()
    (days / "day_1.gz").write_bytes(gzip.compress(b"".join(lines[:700])))
    (days / "day_2").write_bytes(b"")
    (days / "day_3").write_bytes(b"".join(lines[700:]))
    (days / "_SUCCESS").write_text("done")
    names = [[data], [days], [days / "day_*"], sorted(days.glob("d*"))]
    options = ["--val-share=0", "--epochs=2"]
    runs = (train(tmp_path / str(n), *paths, *options) for n, paths in enumerate(names))
    assert len(set(map(model_bytes, runs))) == 1


def test_early_stopping_keeps_the_best_epoch(tmp_path, data):
    val = write_libsvm(tmp_path / "val.svm", *clicks(500, seed=1))
    options = [data, "--val", val, "--v-lr=0.3", "--v-l2=0"]
    run = train(tmp_path / "run", *options)
    losses, best = metrics(run, "logloss"), summary(run)["epoch"]
    assert best == 1 + np.argmin(losses) == len(losses) - 2
    shorter = train(tmp_path / "shorter", *options, "--epochs", best, *ALL_EPOCHS)
    assert model_bytes(run) == model_bytes(shorter)


@pytest.mark.parametrize(
    "options",
    [[], ["--keep-negatives=0.5"], ["--solver=lbfgs", "--v-l2=100"], ["--solver=bcd"]],
    ids=str,
)
@pytest.mark.parametrize("stopping", [[], ["--val-share=0"], ALL_EPOCHS], ids=str)
def test_three_epochs_are_two_and_then_one(tmp_path, data, options, stopping):
    three = train(tmp_path / "three", data, "--epochs=3", *options, *stopping)
    two = train(tmp_path / "two", data, "--epochs=2", *options, *stopping)
    more = train(tmp_path / "more", data, "--epochs=1", "--init-from", two)
    assert model_bytes(three) == model_bytes(more) != model_bytes(two)


def test_another_solver_goes_on_from_the_weights(tmp_path, data):
    first = train(tmp_path / "a", data, "--solver=lbfgs", "--val-share=0")
    options = ["--init-from", first, "--solver=sgd", "--lr=1e-6", "--v-lr=1e-6", "--epochs=1"]
    second = train(tmp_path / "b", data, *options, "--l1=0")
    np.testing.assert_allclose(predictions(second, data), predictions(first, data), atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [[], ["--memory=100KB"], ["--solver=lbfgs", "--v-l2=3"], ["--solver=bcd"]],
    ids=str,
)
@pytest.mark.parametrize("at_pause", [1, 4])
def test_a_run_that_is_cut_short_resumes_exactly(tmp_path, monkeypatch, data, options, at_pause):
    monkeypatch.setattr("looseknit.fm.engine._ROWS_A_THREAD", 700)
    options = [data, *options, "--epochs=7", "--checkpoint-seconds=1e-9"]
    whole = train(tmp_path / "whole", *options)
    interrupt(monkeypatch, at_pause)
    run = train(tmp_path / "run", *options, code=130)
    command("resume", run)
    assert model_bytes(run) == model_bytes(whole)
    assert metrics(run, "objective") == metrics(whole, "objective")


def test_a_signal_saves_and_the_same_command_goes_on(tmp_path, data):
    options = [data, "--epochs=600", *ALL_EPOCHS]
    with Command("train", "fm", *options, "--threads=1", "--out", tmp_path / "a") as job:
        wait_until((tmp_path / "a" / "metrics.jsonl").exists)
        job.send_signal(signal.SIGTERM)
        assert "looseknit resume" in job.ending(128 + signal.SIGTERM).stderr
    runs = [train(tmp_path / name, *options, "--checkpoint-epochs=999") for name in "ab"]
    assert model_bytes(runs[0]) == model_bytes(runs[1])


def test_resume_passes_over_damage_and_notices_changed_input(tmp_path, monkeypatch, data, capsys):
    options = [data, "--epochs=5", "--checkpoint-epochs=1"]
    whole, text = train(tmp_path / "whole", *options), data.read_text()
    interrupt(monkeypatch, at_pause=5)
    run = train(tmp_path / "run", *options, code=130)
    data.write_text(text.replace("\n0 ", "\n1 ", 1))
    command("resume", run, code=2)
    assert f"{data} has changed" in capsys.readouterr().err
    data.write_text(text)
    max(run.glob("checkpoints/*/*model*")).write_bytes(b"cut")
    command("resume", run)
    assert "is damaged. Going on from an earlier checkpoint" in capsys.readouterr().err
    assert model_bytes(run) == model_bytes(whole)


def test_a_checkpoint_that_cannot_be_written_does_not_stop_training(
    tmp_path, monkeypatch, data, capsys
):
    def full(path):
        raise UsageError(f"{path} cannot be written: No space left on device.")

    monkeypatch.setattr(checkpoints, "replacing", full)
    assert model_bytes(train(tmp_path / "run", data, "--checkpoint-epochs=1"))
    assert "No checkpoint was saved" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options", [["--lr=1e20"], ["--v-lr=1e4"], ["--loss=squared", "--v-lr=99"]]
)
def test_divergence_is_an_error_and_leaves_no_model(tmp_path, data, capsys, options):
    run = train(tmp_path / "run", data, *options, code=1)
    assert "diverged, so there is no model. Lower --lr" in capsys.readouterr().err
    assert not (run / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("", [], "no rows"),
        ("1\n0\n", [], "has a feature"),
        ("1 1:1\n1 2:1\n", [], "Every label is positive"),
        (None, ["--label=y"], "--label is for tables"),
        (None, ["--solver=lbfgs", "--lr=1"], "--lr has no effect"),
        (None, ["--dim=0", "--v-l2=1"], "--v-l2 has no effect"),
        (None, ["--loss=squared", "--keep-negatives=0.5"], "--keep-negatives has no effect"),
        (None, ["--solver=bcd", "--max-delay=3"], "--max-delay has no effect"),
        (None, ["--dim=-1"], "--dim is -1"),
        (None, ["--memory=lots"], "such as 500MB"),
        (None, ["--min-workers=1"], "Leave --min-workers out"),
        (None, ["--val=nothing*"], "nothing* does not exist"),
        (None, ["--init-from=nowhere"], "has no config.json"),
    ],
)
def test_a_mistake_gets_one_message(tmp_path, data, capsys, text, options, words):
    if text is not None:
        data.write_text(text)
    train(tmp_path / "run", data, *options, code=2)
    assert words in capsys.readouterr().err
    assert not list(tmp_path.glob("run/*"))


def test_options_come_from_a_config_file_and_a_run_is_not_replaced(tmp_path, data):
    (config := tmp_path / "fm.toml").write_text("dim = 3\nepochs = 9\nintercept = false\n")
    run = train(tmp_path / "run", data, "--config", config, "--epochs=2")
    intercept, _, V = dense_model(run, 60)
    assert (intercept, V.shape[1], summary(run)["epochs"]) == (0, 3, 2)
    train(run, data, code=2)
    assert dense_model(train(run, data, "--overwrite"), 60)[2].shape[1] == 16


def test_one_machine_needs_no_torch(tmp_path, data):
    script = f"""
import sys
from looseknit.cli import main
assert main(["train", "fm", "{data}", "--out", "{tmp_path / "run"}"]) == 0
assert main(["evaluate", "{tmp_path / "run"}", "{data}"]) == 0
assert not {{"torch", "sklearn", "pyarrow"}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=240)


@pytest.mark.parametrize("version", range(1, checkpoints.FORMAT_VERSION + 1))
def test_every_format_predicts_resumes_and_trains_further(tmp_path, monkeypatch, version):
    shutil.copytree(FORMATS / str(version), tmp_path / "saved")
    monkeypatch.chdir(tmp_path / "saved")
    then = np.loadtxt("predictions.csv", skiprows=1)
    np.testing.assert_allclose(predictions(Path("finished"), "shop.csv"), then, atol=1e-6)
    command("resume", "unfinished", "--workers=1")
    np.testing.assert_allclose(predictions(Path("unfinished"), "shop.csv"), then, atol=0.02)
    further = train(tmp_path / "further", "shop.csv", "--init-from=finished", "--epochs=1")
    assert metrics(further, "objective")[0] < metrics(Path("finished"), "objective")[0]


def test_rows_that_were_held_out_count_once_they_are_trained_on(tmp_path, data):
    (other := tmp_path / "b.svm").write_text("1 100:1\n0 101:1\n" * 20)
    first = train(tmp_path / "a", data, "--val", other, "--solver=lbfgs", "--epochs=2")
    second = train(tmp_path / "b", data, other, "--init-from", first, "--val-share=0", "--epochs=5")
    assert dense_model(second, 102)[1][100] > 0


def test_lbfgs_goes_on_exactly_after_more_features_got_factors(tmp_path, data):
    common = [data, "--solver=lbfgs", "--val-share=0", "--v-l2=3"]
    first = train(tmp_path / "first", *common, "--v-threshold=170", "--epochs=2")
    options = [*common, "--init-from", first, "--v-threshold=0"]
    whole, part = (train(tmp_path / str(n), *options, "--epochs", n) for n in (6, 4))
    more = train(tmp_path / "more", data, "--init-from", part, "--epochs=2")
    assert model_bytes(more) == model_bytes(whole)


def test_no_output_replaces_an_input(tmp_path, data, capsys):
    run, text = train(tmp_path / "run", data, "--epochs=1"), data.read_text()
    command("predict", run, data, "--out", data, code=2)
    command("export", run, "--to=text", "--out", run / "model.safetensors", code=2)
    command("difacto", f"task=predict model_in={run} data_in={data} pred_out={data}", code=2)
    keys = f"task=convert data_in={data} data_format=libsvm data_out={data} data_out_format=rec"
    command("difacto", keys, code=2)
    assert capsys.readouterr().err.count("is an input of this command") == 4
    assert data.read_text() == text


def test_data_that_the_model_cannot_know_is_refused(tmp_path, data, capsys):
    run, other = train(tmp_path / "run", data, "--epochs=1"), tmp_path / "other.txt"
    other.write_text("1 100:1\n0 101:1\n" * 20)
    command("evaluate", run, other, code=2)
    other.write_text("1 1:1\n0 1:1\n" * 20)
    command("evaluate", run, other)
    other.write_text("\t".join(["1", *["5"] * 13, *["68fd1e64"] * 26]) + "\n")
    command("evaluate", run, other, code=2)
    said = capsys.readouterr().err
    assert "knows none of this data's features" in said
    assert "is criteo, and the model is for libsvm" in said


def test_lbfgs_learns_the_pairs_of_narrow_rows_with_defaults(tmp_path):
    random = np.random.default_rng(0)
    user, advert = random.integers(100, size=20_000), random.integers(40, size=20_000)
    click = 2 * (user % 2 == advert % 2) - 2.25 + random.logistic(size=20_000) > 0
    rows, data = np.column_stack([user, advert, click]), tmp_path / "clicks.csv"
    np.savetxt(data, rows, "%d", ",", header="user_id,advert_id,click", comments="")
    run = train(tmp_path / "run", data, "--solver=lbfgs", "--checkpoint-epochs=999")
    assert summary(run)["auc"] > 0.68  # a linear model's is 0.5
