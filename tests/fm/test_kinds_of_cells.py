"""Scoring from memory takes whatever training read, and refuses ids that have changed type."""

import numpy as np
import pandas as pd
import pytest
from support.sparse import predictions, train

import looseknit
from looseknit import UsageError
from looseknit.fm import FMRegressor


def log(cells, **more):
    return pd.DataFrame({"label": np.arange(len(cells)) % 2, "item": cells, **more})


def written(path, frame):
    frame.to_csv(path, index=False)
    return path


def scores_as_its_file(run, frame, path):
    right = predictions(run, written(path, frame))
    np.testing.assert_allclose(looseknit.load(run).score(frame), right, atol=1e-5)


@pytest.mark.parametrize("late", [7, -7, 2.5, True, 2.0**60, 2.0**53 + 2])
def test_a_kind_from_outside_the_sample_or_another_day_is_taken(tmp_path, monkeypatch, late):
    monkeypatch.setattr("looseknit.fm.reading.sample._ROWS", 5)
    usual, odd = log(["a", "b", "007"] * 60), log([late] * 8)
    whole = written(tmp_path / "a.csv", pd.concat([usual, odd[:1]]))
    scores_as_its_file(train(tmp_path / "whole", whole, "--epochs=1"), odd, tmp_path / "odd.csv")
    run = train(tmp_path / "first", written(tmp_path / "b.csv", usual), "--epochs=1")
    with pytest.raises(UsageError, match='Column "item" was given'):
        looseknit.load(run).score(odd)
    for day, name in enumerate(["odd.csv", "b.csv"]):
        run = train(tmp_path / str(day), tmp_path / name, "--init-from", run, "--epochs=1")
        scores_as_its_file(run, odd, tmp_path / "odd.csv")


def test_kinds_come_from_every_worker_and_from_a_cache(tmp_path, together, capsys):
    frames = log(["a", "b"] * 5000), log([1, 2] * 20), log([True, False] * 20)
    files = [written(tmp_path / f"{n}.csv", frame) for n, frame in enumerate(frames)]
    runs = [together(3, tmp_path / "team", *files, "--epochs=1")]
    for name in "ab":
        options = "--epochs=1", "--memory=100KB", "--cache", tmp_path / "cache"
        runs.append(train(tmp_path / name, *files, *options))
    assert "rows that are cached" in capsys.readouterr().err
    for run in runs:
        model = looseknit.load(run)
        assert model.score({"item": 1}) == model.score({"item": "1"})
        assert model.score({"item": True}) == model.score({"item": "true"})
        with pytest.raises(UsageError, match="integers and booleans and text"):
            model.score({"item": 2.5})


@pytest.mark.parametrize("first", [0, ""])
def test_a_constant_column_is_judged_again_on_a_later_day(tmp_path, capsys, first):
    items, price = ["a", "b", "c"] * 100, np.arange(300) % 2 + np.linspace(0, 0.5, 300)
    run = train(tmp_path / "0", written(tmp_path / "0.csv", log(items)), "--epochs=1")
    days = [(first, "Left out, as the same in every row: price"), (price, "in bins: price")]
    for day, (cells, words) in enumerate(days, 1):
        data = written(tmp_path / f"{day}.csv", log(items, price=cells))
        run = train(tmp_path / str(day), data, "--init-from", run, "--epochs=1")
        assert words in capsys.readouterr().err
    scores_as_its_file(run, log(items, price=price), data)


@pytest.mark.parametrize("cells", [[2.5, 3], [True, False], [2.0**60, 3], np.float32([2**30, 3])])
def test_an_estimators_run_takes_the_kinds_of_every_call(tmp_path, cells):
    model = FMRegressor().partial_fit(pd.DataFrame({"item": ["a", "b"]}), [0, 1])
    model.partial_fit(X := pd.DataFrame({"item": cells}), [5, 0]).save(tmp_path / "run")
    right = model.predict(X)
    np.testing.assert_allclose(looseknit.load(tmp_path / "run").score(X), right, atol=1e-5)


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        (["0083", "4567"], [83, 4567]),
        (["0083", "4567"], [83.0, None]),
        (["0083", "4567"], [83, "4567"]),
        (["0083", "4567"], pd.Categorical([83, 4567])),
        ([f"{n:04d}" for n in range(980, 1020)] * 2, [983]),
        ([["0083"], ["4567", "0083"]], [[83]]),
        ([2**60 + 1, 2**60 + 2], [2.0**60]),
        ([2**25 + 1, 2**25 + 2], np.float32([2**25])),
        ([True, False], [1, 0]),
        ([1, 0], [True, False]),
        ([1, 2], [1.5]),
        ([1, 2], pd.to_datetime(["2026-01-01"])),
    ],
)
def test_an_estimator_refuses_the_ids_that_its_run_does(tmp_path, trained, given):
    model = FMRegressor(encode=True, epochs=1)
    model.fit(X := pd.DataFrame({"item": trained}), np.arange(len(X))).save(tmp_path / "run")
    assert np.ptp(model.predict(X)) > 0
    for score in (model.predict, looseknit.load(tmp_path / "run").score):
        with pytest.raises(UsageError, match='Column "item" was given'):
            score(pd.DataFrame({"item": given}))


def test_an_estimator_takes_an_integer_that_cannot_have_lost_zeros():
    model = FMRegressor(epochs=1).fit(pd.DataFrame({"item": ["0083", "4567"]}), [0, 1])
    scores = [model.predict(pd.DataFrame({"item": [x]}))[0] for x in ("4567", 4567, 4567.0, "1")]
    assert scores[0] == scores[1] == scores[2] != scores[3]
