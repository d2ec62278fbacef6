"""`--init-from` with rows that the model has not seen."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from sklearn.metrics import log_loss, mean_squared_error
from support.sparse import (
    assert_same_model,
    command,
    dense_model,
    margins,
    model_bytes,
    predictions,
    sigmoid,
    summary,
    train,
    write_libsvm,
)
from support.teams import team_command

from looseknit.fm.saving import Saver

FIELDS, VALUES = 8, 30
NEW = FIELDS * VALUES
"""The id that only the later days have."""
SOLVERS = ["sgd", "lbfgs", "bcd"]
SELDOM_SAVED = "--checkpoint-epochs=999"


def draw(size, seed, loss="logistic"):
    effects, random = np.random.default_rng(99).normal(0, 0.5, NEW), np.random.default_rng(seed)
    X = np.eye(VALUES)[random.integers(VALUES, size=(size, FIELDS))].reshape(size, -1)
    y = X @ effects - 1 + random.logistic(size=size)
    return np.pad(X, [(0, 0), (0, 1)]), (y > 0).astype(int) if loss == "logistic" else y


def error(run, loss="logistic"):
    X, y = draw(4000, 1000, loss)
    outputs = margins(X, *dense_model(run, NEW + 1))
    return log_loss(y, sigmoid(outputs)) if loss == "logistic" else mean_squared_error(y, outputs)


def update(run, earlier, rows, *options):
    data = write_libsvm(run.with_suffix(".svm"), *rows)
    return train(run, data, "--init-from", earlier, SELDOM_SAVED, *options)


@pytest.fixture(scope="module")
def month(tmp_path_factory):
    folder = tmp_path_factory.mktemp("month")

    def run(solver, loss="logistic"):
        if not (data := folder / f"{loss}.svm").exists():
            write_libsvm(data, *draw(4000, 0, loss))
        out, dim = folder / f"{solver}-{loss}", ["--dim=4"] * (solver != "bcd")
        return out if out.exists() else train(out, data, "--solver", solver, *dim, SELDOM_SAVED)

    return run


@pytest.mark.parametrize("loss", ["logistic", "squared"])
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("size", [10, 400])
def test_a_day_is_learnt_whole_and_does_no_harm(tmp_path, month, solver, loss, size):
    X, y = draw(size, 1, loss)
    X[:8, NEW], y[:8] = 1, 1 if loss == "logistic" else 3
    new = update(tmp_path / "new", old := month(solver, loss), (X, y))
    assert error(new, loss) < 1.005 * error(old, loss)
    assert dense_model(new, NEW + 1)[1][NEW] > 0
    assert summary(new)["train_examples"] == size


@pytest.mark.parametrize(("solver", "then"), [("sgd", "lbfgs"), ("lbfgs", "sgd"), ("bcd", "sgd")])
def test_another_solver_does_no_harm(tmp_path, month, solver, then):
    new = update(tmp_path / "new", month(solver), draw(250, 1), "--solver", then)
    assert error(new) < 1.005 * error(month(solver))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("loss", "label"), [("logistic", 0), ("logistic", 1), ("squared", 5)])
def test_a_day_of_one_class_does_no_harm(tmp_path, month, solver, loss, label):
    new = update(tmp_path / "new", old := month(solver, loss), (draw(600, 1)[0], [label] * 600))
    assert error(new, loss) < 1.005 * error(old, loss)
    assert model_bytes(new) != model_bytes(old)


SPOILT = {
    "one click": ("logistic", lambda y: np.arange(len(y)) == 0),
    "a tenth of the clicks": ("logistic", lambda y: y * (np.arange(len(y)) % 10 == 0)),
    "nearly all clicks": ("logistic", lambda y: y | (np.arange(len(y)) % 20 > 0)),
    "swapped": ("logistic", lambda y: 1 - y),
    "of other rows": ("logistic", lambda y: y[::-1]),
    "cents": ("squared", lambda y: y * 100),
    "thousands": ("squared", lambda y: y / 1000),
    "shifted": ("squared", lambda y: y + 8),
    "late amounts": ("squared", lambda y: y * (np.arange(len(y)) % 50 == 0)),
}


@pytest.mark.parametrize("solver", ["sgd", "lbfgs"])
@pytest.mark.parametrize("fault", SPOILT)
def test_a_day_of_implausible_labels_does_no_harm(tmp_path, month, solver, fault, capsys):
    loss, spoil = SPOILT[fault]
    X, y = draw(1000, 1, loss)
    new = update(tmp_path / "new", old := month(solver, loss), (X, 1 * spoil(y)))
    assert error(new, loss) < 1.01 * error(old, loss)
    assert "rows count as" in capsys.readouterr().err


@pytest.mark.parametrize("loss", ["logistic", "squared"])
def test_a_drift_of_tens_of_percent_is_learnt_in_full(tmp_path, month, loss, capsys):
    X, y = draw(1000, 1, loss)
    y = y * (np.arange(1000) % 5 > 1) if loss == "logistic" else y * 1.4
    new = update(tmp_path / "new", old := month("sgd", loss), (X, y))
    assert "rows count as" not in capsys.readouterr().err
    before, after = (margins(X, *dense_model(run, NEW + 1)).mean() for run in (old, new))
    assert after < before - 0.1


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_chain_of_days_gains_and_learns_an_id_that_comes_once_a_day(tmp_path, month, solver):
    run = month(solver)
    for day in range(1, 11):
        X, y = draw(250, day)
        X[0, NEW], y[0] = 1, 1
        run = update(tmp_path / str(day), run, (X, y))
    assert error(run) < error(month(solver))
    assert dense_model(run, NEW + 1)[1][NEW] > 0


@pytest.mark.parametrize("solver", ["lbfgs", "bcd"])
def test_a_batch_solver_ends_near_its_optimum_for_all_rows(tmp_path, monkeypatch, solver):
    """With one feature a row, the loss is a parabola in each weight, so ridge's formula holds."""
    monkeypatch.setattr("looseknit.fm.solvers.anchor._STIFFNESS", 1)
    monkeypatch.setattr("looseknit.fm.solvers.anchor._PROBES", 400)
    random = np.random.default_rng(0)
    X = np.eye(5)[random.integers(5, size=400)]
    y = X @ np.arange(5) + random.normal(size=400) + (np.arange(400) >= 300)
    options = ["--solver", solver, "--dim=0", "--no-intercept", "--l2=3", "--val-share=0"]
    options += ["--l1=0"] * (solver == "bcd")
    old = train(tmp_path / "old", write_libsvm(tmp_path / "a.svm", X[:300], y[:300]), *options)
    new = update(tmp_path / "new", old, (X[300:], y[300:]))
    np.testing.assert_allclose(dense_model(new, 5)[1], X.T @ y / (X.sum(0) + 3), atol=0.04)


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_start_is_kept_if_validation_prefers_it(tmp_path, month, solver, capsys):
    (X, y), val = draw(1000, 1), write_libsvm(tmp_path / "val.svm", *draw(4000, 0))
    late = y * (np.arange(1000) % 5 > 1)
    spoilt = update(tmp_path / "spoilt", month(solver), (X, late), "--val", val)
    assert "No epoch improved" in capsys.readouterr().err
    assert model_bytes(spoilt) == model_bytes(month(solver))
    command("evaluate", spoilt, val, "--json")
    scores = json.loads(capsys.readouterr().out)
    assert summary(spoilt)["logloss"] == pytest.approx(scores["logloss"], abs=1e-6)


def test_options_for_validation_are_taken_only_where_they_are_given(tmp_path):
    data = write_libsvm(tmp_path / "a.svm", *draw(1000, 0))
    old = train(tmp_path / "old", data, "--val-share=0.3", "--early-stopping=1", "--epochs=2")
    assert not summary(update(tmp_path / "plain", old, draw(400, 1)))["held_out"]
    for name, option in (("share", "--val-share=0.3"), ("epochs", "--epochs=9")):
        assert 90 < summary(update(tmp_path / name, old, draw(400, 1), option))["examples"] < 150


def test_a_file_that_grows_is_validated_on_rows_that_were_never_trained_on(tmp_path, month):
    rows = [np.concatenate(pair) for pair in zip(draw(4000, 0), draw(200, 1), strict=True)]
    new = update(tmp_path / "new", month("lbfgs"), rows)
    assert 0 < summary(new)["examples"] - summary(month("lbfgs"))["examples"] < 50
    assert not list(new.glob("checkpoints/*/*anchor*"))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("label", [None, 1])
def test_three_epochs_of_an_update_are_two_and_then_one(tmp_path, month, solver, label):
    X, y = draw(250, 1)
    rows = X, y if label is None else [label] * 250
    three, two = (update(tmp_path / str(n), month(solver), rows, "--epochs", n) for n in (3, 2))
    more = update(tmp_path / "more", two, rows, "--epochs=1")
    assert model_bytes(three) == model_bytes(more) != model_bytes(two)


@pytest.mark.parametrize("solver", ["lbfgs", "bcd"])
def test_an_update_resumes_exactly_or_on_more_workers(tmp_path, monkeypatch, month, solver):
    data = write_libsvm(tmp_path / "day.svm", *draw(400, 1))
    options = [data, "--init-from", month(solver), SELDOM_SAVED]
    whole = train(tmp_path / "whole", *options)

    def save_and_die(saver, epoch=None):
        saver._save()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Saver, "pause", save_and_die)
        one, two = (train(tmp_path / name, *options, code=130) for name in ("one", "two"))
    command("resume", one)
    assert model_bytes(one) == model_bytes(whole)
    assert team_command(monkeypatch, 2, "train", "fm", *options, "--out", two) == [0, 0]
    for a, b in zip(dense_model(two, NEW), dense_model(whole, NEW), strict=True):
        np.testing.assert_allclose(a, b, atol=0.01)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("label", [None, 1])
def test_several_workers_update_as_safely(tmp_path, monkeypatch, month, solver, label):
    monkeypatch.setattr("looseknit.files.chunks.CHUNK_BYTES", 5000)
    X, y = draw(400, 1)
    X[:, NEW] = y
    data = write_libsvm(tmp_path / "day.svm", X, y if label is None else [label] * 400, 2 + y)
    arguments = ["train", "fm", data, "--init-from", month(solver), "--out", tmp_path / "new"]
    assert team_command(monkeypatch, 2, *arguments, "--threads=1", SELDOM_SAVED) == [0, 0]
    assert summary(tmp_path / "new")["train_examples"] == 400
    assert error(tmp_path / "new") < 1.02 * error(month(solver))
    assert label or dense_model(tmp_path / "new", NEW + 1)[1][NEW] > 0


def test_a_small_day_keeps_the_defaults_of_all_rows_so_far(tmp_path, month):
    runs = month("sgd"), update(tmp_path / "new", month("sgd"), draw(10, 1))
    old, new = (json.loads(next(r.glob("checkpoints/*/*.json")).read_text()) for r in runs)
    assert new["lineage"]["rows"]["rows"] == old["lineage"]["rows"]["rows"] + 10
    assert new["lineage"]["recipe"]["batch_size"] == old["lineage"]["recipe"]["batch_size"]


@pytest.mark.parametrize(
    "options", [[], ["--memory=100KB"], ["--solver=lbfgs", "--dim=2"], ["--solver=bcd"]], ids=str
)
def test_only_the_ratios_of_weights_count_in_each_run(tmp_path, options):
    weights, runs = np.random.default_rng(0).uniform(0.2, 3, 1500), []
    for first, second in ((1, 1), (2.0**-80, 2.0**70)):
        data = write_libsvm(tmp_path / "a.svm", *draw(1500, 0), weights * first)
        old = train(tmp_path / f"old{len(runs)}", data, *options, "--epochs=4")
        rows = *draw(200, 1), weights[:200] * second
        runs.append(update(tmp_path / f"new{len(runs)}", old, rows))
    assert_same_model(*runs, features=NEW)
    assert len(safetensors.numpy.load(model_bytes(runs[0]))["w"]) > 50


def test_a_format_1_run_with_small_weights_is_updated_like_one_with_none(tmp_path):
    formats = Path(__file__).with_name("formats")
    data, day = formats / "1/shop.csv", tmp_path / "day.csv"
    options = ["--ignore=order", "--dim=2", "--epochs=4", "--val-share=0"]
    earlier = formats / "1-weighted/finished", train(tmp_path / "plain", data, *options)
    day.write_text("".join(data.read_text().splitlines(keepends=True)[:60]))
    a, b = (train(tmp_path / str(n), day, "--init-from", run) for n, run in enumerate(earlier))
    np.testing.assert_allclose(predictions(a, data), predictions(b, data), atol=1e-5)


def test_whole_weights_from_one_up_count_as_repeated_rows(tmp_path):
    (X, y), times = draw(100, 0), np.arange(100) % 4 + 1
    options = ["--solver=lbfgs", "--dim=0", "--val-share=0", SELDOM_SAVED]
    merged = write_libsvm(tmp_path / "a.svm", X, y, times)
    repeated = write_libsvm(tmp_path / "b.svm", X.repeat(times, axis=0), y.repeat(times))
    a, b = (train(data.with_suffix(""), data, *options) for data in (merged, repeated))
    np.testing.assert_allclose(predictions(a, merged), predictions(b, merged), atol=1e-3)
