import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.federation import assert_same_weights
from support.sparse import command, summary
from support.tracks import walkers, write_tracks

FORMAT_1 = Path(__file__).with_name("formats") / "1-tracks"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tracks")
    data = [write_tracks(folder / f"{n}.csv", agents=30, seed=n) for n in range(6)]
    command("train", "tracks", *data[1:], "--val", data[0], "--epochs=12", "--out", folder / "run")
    return folder / "run"


def evaluate(capsys, *arguments):
    capsys.readouterr()
    command("evaluate", *arguments, "--json")
    return json.loads(capsys.readouterr().out)


def predict(run, data, *options):
    command("predict", run, data, *options, "--out", out := data.with_name("out.csv"))
    return list(csv.DictReader(out.read_text().splitlines()))


def test_the_default_model_beats_constant_velocity(trained):
    scores = summary(trained)
    assert max(scores["min_ade"], scores["ade"]) < 0.2 * scores["cv_ade"]


def test_scores_follow_from_the_predictions(trained, tmp_path, capsys):
    """Each track has one window, and what is predicted from its first part is scored by hand."""
    rows = [(f - 10 * ((n - 1) % 3), n, *rest) for f, n, *rest in walkers(12, points=20, seed=9)]
    said = predict(trained, write_tracks(tmp_path / "past.csv", [r for r in rows if r[0] < 80]))
    assert [int(row["frame"]) for row in said[:12]] == list(range(80, 200, 10))
    paths = np.array([[row["x"], row["y"]] for row in said], float).reshape(12, 21, 12, 2)
    chances = np.array([row["probability"] or 0 for row in said[::12]], float).reshape(12, 21)
    assert chances.sum(axis=1) == pytest.approx(1, abs=1e-4)
    assert (np.diff(chances[:, 1:]) <= 0).all()
    truth = np.array([row[2:4] for row in rows]).reshape(12, 20, 2)[:, 8:]
    errors = np.linalg.norm(paths - truth[:, None], axis=3)
    gaps = np.linalg.norm(paths[:, :1] - truth, axis=3).min(axis=2) + 9 * np.eye(12)
    expected = {
        "ade": errors[:, 0].mean(axis=1),
        "fde": errors[:, 0, -1],
        "min_ade": errors[:, 1:].mean(axis=2).min(axis=1),
        "min_fde": errors[:, 1:, -1].min(axis=1),
        "collisions": gaps.min(axis=1) < 1.5,
    }
    data = write_tracks(tmp_path / "whole.csv", rows)
    scores = evaluate(capsys, trained, data, "--collision-distance=1.5")
    assert 0 < scores["collisions"] < 1
    for prefix, chosen in {"": ..., "scene/whole/": ..., "class/Biker/": slice(2, None, 3)}.items():
        for name, each in expected.items():
            assert scores[prefix + name] == pytest.approx(each[chosen].mean(), abs=1e-4)


def test_every_track_gets_a_forecast_and_a_picture(trained, tmp_path, capsys):
    short = [(0, "=1+1", 5, 5, "Dog"), (0, "two", 0, 0, ""), (10, "two", 0.5, 0, "")]
    data = write_tracks(tmp_path / "a.csv", walkers(2) + short)
    said = predict(trained, data, "--alternatives=0", "--plot", tmp_path / "a.png")
    assert [row["id"] for row in said[::12]] == ["1", "2", "'=1+1", "two"]
    assert float(said[-12]["x"]) == pytest.approx(1, abs=0.3)
    assert "has not learned these classes: Dog" in capsys.readouterr().err
    assert len(Image.open(tmp_path / "a.png").getcolors(1 << 16)) > 50
    command("evaluate", trained, data, "--plot", tmp_path / "a.svg")
    assert "class Walker" in capsys.readouterr().out
    assert all(f"<!-- {x} -->" in (tmp_path / "a.svg").read_text() for x in ("past", "truth"))


@pytest.mark.parametrize("kind", [["--model=naive"], ["--model=pooling", "--per-class"]], ids=str)
def test_a_gru_goes_to_npz_and_back(tmp_path, kind):
    data = write_tracks(tmp_path / "a.csv")
    options = ["--optimizer=momentum-rmsprop", "--update-decay=0.1", "--schedule=plateau"]
    command("train", "tracks", data, *kind, *options, "--epochs=2", "--out", tmp_path / "a")
    command("export", tmp_path / "a", "--to=npz", "--out", tmp_path / "a.npz")
    assert set(np.load(tmp_path / "a.npz")) >= set("DEUWVbc")
    for start in ("a.npz", "a"):
        options = ["--init-from", tmp_path / start, "--lr=1e-12", "--epochs=1", "--overwrite"]
        command("train", "tracks", data, *options, "--out", tmp_path / "b")
        assert_same_weights(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train tracks a.csv --model poling", 'Did you mean "pooling"'),
        ("train tracks a.csv --horizon 50", "the longest has 24"),
        ("train tracks a.csv --min-agents 50", "Lower --min-agents"),
        ("train tracks a.csv --ignore class --per-class", "--per-class needs classes"),
        ("train tracks a.csv --init-from a.csv", "a.csv cannot be read"),
        ("train tracks a.csv --init-from pickled.npz", "is not an .npz"),
        ("train tracks a.csv --init-from uneven.npz", "do not fit together"),
        ("train tracks a.csv --init-from RUN --model naive", "Leave --model out"),
        ("train tracks a.csv --update-decay 0.1", "no effect without --optimizer"),
        ("fed simulate tracks a.csv --max-length 9", "--max-length has no effect"),
        ("fed simulate tracks a.csv --schedule plateau", "another --schedule"),
        ("fed simulate tracks a.csv --dp-epsilon 8 --dp-clip 1", "Give --scale"),
        ("fed serve tracks", "or else --scale"),
        ("export RUN --to npz", "is for --model naive or pooling"),
        ("export RUN --to text", "Give --to npz"),
        ("predict RUN a.csv --text x", "--text has no effect"),
        ("predict RUN a.csv --plot a.csv", "is an input"),
    ],
)
def test_mistakes_get_one_message(trained, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_tracks(tmp_path / "a.csv")
    np.savez("pickled.npz", **dict.fromkeys("EUWVbc", np.array([{}])))
    np.savez("uneven.npz", **dict.fromkeys("EUWVbc", np.zeros((3, 3, 3))))
    command(*arguments.replace("RUN", str(trained)).split(), "--out=out", code=2)
    assert message in capsys.readouterr().err


def test_the_first_format_scores_and_reports_as_it_did(tmp_path, capsys):
    scores, then = evaluate(capsys, FORMAT_1, write_tracks(tmp_path / "a.csv")), summary(FORMAT_1)
    assert all(scores[name] == pytest.approx(then[name], rel=1e-3) for name in ("ade", "min_fde"))
    command("report", shutil.copytree(FORMAT_1, tmp_path / "run"), "--out", tmp_path / "a.html")
    assert "worker 1" in (tmp_path / "a.html").read_text()
