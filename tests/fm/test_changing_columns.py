"""Training further on a table whose columns have changed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.sparse import command, predictions, train


def write_log(path, *names, seed=0):
    random = np.random.default_rng(seed)
    cells = random.integers(4, size=(600, 3))
    columns = dict(zip(["city", "advert", "place"], cells.T, strict=True))
    columns |= {"town": columns["city"], "click": columns["place"] % 2}
    rows = zip(*(columns[name] for name in names), strict=True)
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in [names, *rows]))
    return path


def features(run):
    return json.loads((run / "config.json").read_text())["task"]["input"]["columns"]["categorical"]


def auc(run, data, capsys):
    capsys.readouterr()
    command("evaluate", run, data, "--json")
    return json.loads(capsys.readouterr().out)["auc"]


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    data = write_log(folder / "a.csv", "click", "city", "advert")
    return train(folder / "run", data, "--epochs=2"), data


def test_a_new_column_is_learned(tmp_path, old, capsys):
    today = write_log(tmp_path / "b.csv", "place", "click", "city", "advert", seed=1)
    run = train(tmp_path / "run", today, "--init-from", old[0])
    assert "New in this run: place." in capsys.readouterr().err
    assert auc(run, today, capsys) > 0.99
    command("predict", run, old[1], "--out", tmp_path / "out.csv", code=2)
    assert 'no column "place"' in capsys.readouterr().err


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_column_that_only_later_files_have_is_learned(tmp_path, old, capsys, goes_on):
    today = write_log(tmp_path / "b.csv", "click", "city", "advert", "place", seed=1)
    run = train(tmp_path / "run", old[1], today, *["--init-from", old[0]] * goes_on)
    assert auc(run, today, capsys) > 0.99


def test_a_column_that_has_gone_is_named_and_can_be_ignored(tmp_path, old, capsys):
    renamed = write_log(tmp_path / "b.csv", "click", "town", "advert", seed=1)
    train(tmp_path / "run", renamed, "--init-from", old[0], code=2)
    assert 'no column "city", which training had' in capsys.readouterr().err
    run = train(tmp_path / "run", renamed, "--init-from", old[0], "--ignore=city", "--epochs=1")
    assert features(run) == ["advert", "town"]
    assert len(predictions(run, renamed)) == 600


def test_an_ignored_column_stays_so_until_it_is_given_a_role(tmp_path):
    whole = write_log(tmp_path / "a.csv", "click", "city", "place")
    part = write_log(tmp_path / "b.csv", "click", "city")
    run = train(tmp_path / "first", whole, "--ignore=place", "--epochs=1")
    for day, given in enumerate([[part, "--ignore=place"], [part], [whole]]):
        run = train(tmp_path / str(day), *given, "--init-from", run, "--epochs=1")
        assert features(run) == ["city"]
    run = train(tmp_path / "last", whole, "--init-from", run, "--categorical=place", "--epochs=1")
    assert features(run) == ["city", "place"]


@pytest.mark.parametrize("option", ["--numeric=city", "--label=city", "--weight=city", "--time=2"])
def test_a_feature_keeps_its_role(tmp_path, old, capsys, option):
    train(tmp_path / "run", old[1], "--init-from", old[0], option, code=2)
    assert '"city"' in capsys.readouterr().err


def test_a_run_that_resumes_takes_no_new_column(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("formats") / "1", tmp_path / "1"))
    head, *rows = Path("shop.csv").read_text().splitlines()
    Path("shop.csv").write_text("\n".join([f"{head},place", *(f"{row},a" for row in rows)]))
    command("resume", "unfinished", "--workers=1")
    assert features(Path("unfinished")) == ["city"]
