import datetime
import decimal
import enum
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support.sparse import clicks, predictions, train, write_libsvm

import looseknit
from looseknit import UsageError

ROW = {"user": "u1", "movie_id": 3, "zip": "0123", "paid": True, "price": 2.5, "tags": "a|b"}
ROW |= {"seen": "2026-01-01T07:00:00"}


class Movie(enum.IntEnum):
    THIRD = 3


def shop(size=600):
    random = np.random.default_rng(0)
    user, movie, zip, paid = (random.integers(n, size=size) for n in (4, 6, 3, 2))
    return pd.DataFrame(
        {
            "user": [f"u{n}" for n in user],
            "movie_id": movie,
            "zip": np.array(["0123", "4567", "0890"])[zip],
            "paid": paid == 1,
            "price": np.where(user == 3, np.nan, random.exponential(3, size).round(2)),
            "tags": ["|".join(random.permutation([*"abcd"])[: n % 4]) for n in range(size)],
            "seen": pd.to_datetime(1_767_225_600 + random.integers(10**6, size=size), unit="s"),
            "rating": (user % 2 == movie % 2) + movie + random.normal(0, 0.1, size),
        }
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    shop().to_csv(data := folder / "a.csv", index=False)
    run = train(folder / "run", data, "--time=seen", "--epochs=5", "--dim=3")
    return looseknit.load(run), predictions(run, data)


@pytest.fixture
def model(trained):
    return trained[0]


SAME = {
    "movie_id": [
        *["3", " 3 ", b"3", bytearray(b"3"), 3.0, np.float32(3), np.uint8(3), np.array(3)],
        *[np.bytes_(b"3"), np.str_("3"), decimal.Decimal("3.00"), Movie.THIRD, pa.scalar(3)],
    ],
    "paid": ["TRUE", np.True_],
    "price": ["2.5", b"2.5", np.float32(2.5), decimal.Decimal("2.5")],
    "tags": [["b", "a"], ("a", b"b"), {"a", "b"}, np.array(["a", "b"]), "['a', 'b']", b"a|b"],
    "seen": [
        *[1_767_250_800, 1_767_250_800_000.0, datetime.datetime(2026, 1, 1, 7)],
        *[np.datetime64("2026-01-01T07", "ns"), pd.Timestamp("2026-01-01 08:00+01:00")],
    ],
}
WRONG = {
    "movie_id": [
        *[[3], [3, 7], (3,), {3}, {"id": 3}, np.array([3]), 3.5, True, np.True_, float("inf")],
        *[1e17, np.float32(2**25), b"\x03\x00", b"\xff", 3j, object(), datetime.date(2026, 1, 1)],
    ],
    "user": [1, 1.0, False, ["u1"]],
    "zip": [123],
    "paid": [1],
    "price": [True, [2.5], datetime.date(2026, 1, 1)],
    "tags": [[["a"]], {"a": 1}, [1, 2], 7],
    "seen": [True, datetime.timedelta(1)],
}


def pairs(table):
    return [(name, value) for name, values in table.items() for value in values]


@pytest.mark.parametrize(("name", "value"), pairs(SAME))
def test_a_value_of_another_type_has_the_same_score(model, name, value):
    right = model.score(ROW)
    assert abs(model.score(ROW | {name: None}) - right) > 1e-5
    assert model.score(ROW | {name: value}) == pytest.approx(right, abs=2e-6)
    assert model.score(ROW, {name: [value]}) == pytest.approx([right], abs=2e-6)


@pytest.mark.parametrize(("name", "value"), pairs(WRONG))
def test_a_value_of_the_wrong_type_is_an_error(model, name, value):
    words = f'Column "{name}" was given .* of type \\w+'
    with pytest.raises(UsageError, match=words):
        model.score(ROW | {name: value})
    with pytest.raises(UsageError, match=words):
        model.score(ROW, {name: [ROW[name], value]})


@pytest.mark.parametrize("gap", [float("nan"), np.float32("nan"), pd.NA, pd.NaT, np.ma.masked])
@pytest.mark.parametrize("name", ROW)
def test_every_gap_is_an_empty_cell(model, name, gap):
    assert model.score(ROW | {name: gap}) == model.score(ROW | {name: ""})


@pytest.mark.parametrize(
    "form",
    [
        lambda frame: frame,
        lambda frame: frame.astype(object).rename(columns=str.upper).iloc[:, ::-1],
        lambda frame: frame.astype({"movie_id": "float32", "user": "category", "paid": "boolean"}),
        lambda frame: frame.astype({"movie_id": "category", "price": "Float64"}),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.assign(tags=frame["tags"].str.split("|")),
        lambda frame: pa.table(frame.assign(tags=frame["tags"].str.split("|"))),
        lambda frame: pa.concat_tables([pa.table(frame)[:7], pa.table(frame)[7:]]),
        lambda frame: pa.table(frame).to_batches()[0],
    ],
)
def test_a_frame_scores_as_its_file(trained, form):
    model, written = trained
    np.testing.assert_allclose(model.score(form(shop())), written, atol=1e-5)
    assert model.score(form(shop())[:0]).shape == (0,)


def test_a_row_from_redis(model):
    as_bytes = {name.encode(): str(cell).encode() for name, cell in ROW.items()}
    assert model.score(as_bytes) == model.score(ROW)


def test_rows_score_as_their_file(trained):
    model, written = trained
    rows = [row for _, row in shop()[:100].iterrows()]
    np.testing.assert_allclose(list(map(model.score, rows)), written[:100], atol=1e-5)


def test_what_is_wrong_with_a_frame_is_named(model):
    frame = shop(5)
    wrong = {
        'no column "zip"': frame.drop(columns="zip"),
        'two columns named "zip"': frame.assign(ZIP=1),
        '"zip" was given .* of type int': frame.astype({"zip": int}),
        '"movie_id" was given .* of type float': frame.assign(movie_id=0.5),
        'Row 2: "x" in column "price"': frame.assign(price=["1", "x", "", "", ""]),
    }
    for words, given in wrong.items():
        with pytest.raises(UsageError, match=words):
            model.score(given)


@pytest.mark.parametrize("seed", range(8))
def test_candidates_score_as_whole_rows(model, seed):
    random = np.random.default_rng(seed)
    frame = shop(30)[list(random.permutation(list(ROW))[: 1 + seed])]
    expected = [model.score(ROW | one) for one in frame.to_dict("records")]
    shared = {name: cell for name, cell in ROW.items() if name not in frame}
    for given in frame, pa.table(frame), frame.to_dict("list"), frame.to_dict("records"):
        np.testing.assert_allclose(model.score(shared, given), expected, atol=1e-5)
    assert model.score(shared, []).shape == (0,)


@pytest.mark.parametrize(
    ("candidates", "words"),
    [
        ({"movieid": [1]}, 'Did you mean "movie_id"'),
        ({"movie_id": 3}, "Give a list"),
        ({"movie_id": "37"}, "Give a list"),
        ({"movie_id": [1], "user": []}, "differ in length"),
        ([3, 7], "a dict of columns"),
        ([{"movie_id": 1}, {"user": "u1"}], "the same keys"),
    ],
)
def test_what_is_wrong_with_candidates_is_named(model, candidates, words):
    with pytest.raises(UsageError, match=words):
        model.score(ROW, candidates)


def test_candidates_of_libsvm(tmp_path):
    data = write_libsvm(tmp_path / "a.svm", *clicks(400))
    model = looseknit.load(train(tmp_path / "run", data, "--epochs=3"))
    expected = [model.score(f"1:2 14:1 {more}") for more in ("30:1 40:0.5", "50:1", "", "999:1")]
    scores = model.score({1: 2, 14: 1}, [{30: 1, 40: 0.5}, "50:1", {}, "999:1"])
    np.testing.assert_allclose(scores, expected, atol=1e-6)
    for id in b"3", 3.5, True, (1, 3), "1 3":
        with pytest.raises(UsageError, match=f"of type {type(id).__name__}"):
            model.score({id: 1})


def test_a_run_with_lists_and_times_predicts_as_it_did():
    folder = Path(__file__).with_name("formats") / "config-2"
    assert json.loads((folder / "run/config.json").read_text())["format_version"] == 2
    scores = [
        row["prediction"] for row in looseknit.load(folder / "run").predict_files(folder / "a.csv")
    ]
    np.testing.assert_allclose(
        scores, np.loadtxt(folder / "predictions.csv", skiprows=1), atol=1e-5
    )


def test_long_ids_that_a_gap_made_floats_are_the_same_ids_everywhere(tmp_path):
    users = np.random.default_rng(0).integers(8, size=2000)
    frame = pd.DataFrame({"user_id": np.where(users, users + 1e10, np.nan), "rating": users + 0.5})
    frame.to_parquet(data := tmp_path / "a.parquet")
    model = looseknit.load(train(tmp_path / "run", data))
    for id in (10**10 + 7, 1e10 + 7, "10000000007"):
        assert model.score({"user_id": id}) == pytest.approx(7.5, abs=0.5)
