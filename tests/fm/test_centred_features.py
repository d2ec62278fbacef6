"""Features whose values lie far from 0, or are tiny."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from support.sparse import command, model_bytes, predictions, summary, train, write_libsvm

from looseknit.fm import FMRegressor
from looseknit.fm.saving import Saver

NOISE = 0.3


def draw(size, seed, pairs=0.0):
    """A year, a latitude, a plain number, and a flag that most rows lack."""
    random = np.random.default_rng(seed)
    year, latitude = random.integers(1990, 2026, size), random.normal(-60, 0.1, size)
    plain, flag = random.normal(size=size), random.random(size) < 0.3
    y = 0.2 * (year - 2000) + 10 * (latitude + 60) + plain + flag + pairs * (year - 2008) * plain
    return np.column_stack([year, latitude, plain, flag]), y + random.normal(0, NOISE, size)


def rmse(predicted, y):
    return np.sqrt(np.mean((np.ravel(predicted) - y) ** 2))


def error(run, pairs=0.0):
    X, y = draw(500, 9, pairs)
    return rmse(predictions(run, write_libsvm(run.parent / "test.svm", X, y)), y)


@pytest.mark.parametrize("solver", ["sgd", "lbfgs", "bcd"])
def test_they_are_learnt_as_well_as_by_ridge_and_updated(tmp_path, solver):
    (X, y), (X_test, y_test) = draw(2000, 0), draw(500, 9)
    ridge = rmse(Ridge(1e-6).fit(X, y).predict(X_test), y_test)
    old = train(tmp_path / "old", write_libsvm(tmp_path / "a.svm", X, y), "--solver", solver)
    new = train(
        tmp_path / "new", write_libsvm(tmp_path / "b.svm", *draw(200, 1)), "--init-from", old
    )
    assert max(error(old), error(new)) < 1.1 * ridge


@pytest.mark.parametrize(
    ("workers", "memory"), [(1, "1GB"), (1, "100KB"), (2, "1GB"), (2, "100KB")]
)
def test_the_saved_model_has_their_pairs(tmp_path, together, workers, memory):
    data = write_libsvm(tmp_path / "a.svm", *draw(4000, 0, pairs=0.1))
    val = write_libsvm(tmp_path / "val.svm", *draw(500, 9, pairs=0.1))
    run, options = tmp_path / "run", [data, "--val", val, "--memory", memory, "--epochs=8"]
    train(run, *options) if workers == 1 else together(workers, run, *options)
    assert error(run, pairs=0.1) < 1.3 * NOISE
    assert error(run, pairs=0.1) == pytest.approx(summary(run)["rmse"], rel=0.01)


def with_zeros(size, seed):
    """A pressure that is now and then 0, and so absent, and a tiny amount that often is."""
    random = np.random.default_rng(seed)
    X = random.normal([100, 0], [8, 0.01], (size, 2)) * (random.random((size, 2)) > [0.005, 0.15])
    return X, X @ [1 / 8, 100] + random.normal(0, NOISE, size)


@pytest.mark.parametrize(
    ("workers", "memory"), [(1, "1GB"), (1, "100KB"), (2, "1GB"), (2, "100KB")]
)
def test_some_rows_may_lack_them(tmp_path, together, workers, memory):
    (X, y), (X_test, y_test) = with_zeros(4000, 0), with_zeros(500, 9)
    order = np.argsort(X[:, 0])  # the first rows lack one
    data = write_libsvm(tmp_path / "a.svm", X[order], y[order])
    val = write_libsvm(tmp_path / "val.svm", X_test, y_test)
    run, options = tmp_path / "run", [data, "--val", val, "--memory", memory, "--epochs=8"]
    train(run, *options) if workers == 1 else together(workers, run, *options)
    saved = rmse(predictions(run, val), y_test)
    assert saved < 1.2 * rmse(Ridge(1e-9).fit(X, y).predict(X_test), y_test)
    assert saved == pytest.approx(summary(run)["rmse"], rel=0.01)


def test_a_run_that_is_cut_short_predicts_and_resumes_exactly(tmp_path, monkeypatch):
    X, y = draw(2000, 0)
    X = np.column_stack([X, with_zeros(2000, 1)[0]])
    options = [write_libsvm(tmp_path / "a.svm", X, y), "--epochs=4"]
    whole = train(tmp_path / "whole", *options)

    def save_and_die(saver, epoch=None):
        if epoch == 3:
            saver._save()
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Saver, "pause", save_and_die)
        cut = train(tmp_path / "cut", *options, code=130)
    assert error(cut) < 3 * NOISE
    command("resume", cut)
    assert model_bytes(cut) == model_bytes(whole)


def test_a_later_row_that_lacks_one_has_the_value_0(tmp_path):
    def rows(size, seed, lacking):
        X = np.random.default_rng(seed).normal(4, 1, (size, 2)) * [1, 0.5]
        X[:lacking, 0] = 0
        return X, X[:, 0] - X[:, 1]

    old = train(tmp_path / "old", write_libsvm(tmp_path / "a.svm", *rows(1000, 0, 0)))
    day = write_libsvm(tmp_path / "b.svm", *rows(200, 1, 50))
    new = train(tmp_path / "new", day, "--init-from", old)
    saved = rmse(predictions(new, day), rows(200, 1, 50)[1])
    assert saved == pytest.approx(summary(new)["rmse"], abs=1e-3)
    assert saved < 0.2


def test_a_time_that_runs_on_does_no_harm():
    random, model, errors = np.random.default_rng(0), FMRegressor(random_state=0), []
    for day in range(0, 300, 10):
        X = np.column_stack([100 + day + random.random(500), random.normal(size=500)])
        y = X[:, 1] + random.normal(0, NOISE, 500)
        errors.append(rmse(model.partial_fit(X, y).predict(X), y))
    assert max(errors[-10:]) < 1.2 * NOISE


def test_an_estimator_predicts_by_its_coefficients_and_leaves_its_input_alone():
    X, y = draw(2000, 0, pairs=0.1)
    X = X.astype(np.float32)
    given, model = X.copy(), FMRegressor(encode=False, random_state=0).fit(X, y)
    model.partial_fit(X[:100], y[:100])
    assert rmse(model.predict(X), y) < 1.3 * NOISE
    np.testing.assert_array_equal(X, given)
    x, V = X.astype(np.float64), model.factors_.astype(np.float64)
    pairs = ((x @ V) ** 2 - x**2 @ V**2).sum(axis=1) / 2
    np.testing.assert_allclose(
        model.intercept_ + x @ model.coef_ + pairs, model.predict(X), atol=0.02
    )
