"""Partitions, lists, times and row ids in tables, and libffm's ids by field."""

import datetime
import json
import random
from functools import partial

import cityhash
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset
import pyarrow.parquet
import pytest
from support.sparse import command, listed, predictions, read_rows, train

import looseknit
from looseknit.errors import UsageError
from looseknit.fm.reading import sample
from looseknit.fm.reading.cell_kernels import as_seconds
from looseknit.fm.reading.reader import Reader, choose_schema
from looseknit.fm.reading.time_columns import drifts, recurs
from looseknit.fm.settings import ColumnSettings, InputSettings

GENRES = ["Action", "Comedy", "Drama", "Film Noir", "Köln's", "Music", "Sci-Fi", "War"]
WORDS = ["the", "film", "was", "a", "very", "good", "story", "and", "is", "not", "long", "plot"]
START, DAY = 1_767_225_600, 86400  # a Thursday's midnight


def write(path, **columns):
    table = pa.table(columns)
    path.parent.mkdir(parents=True, exist_ok=True)
    (pyarrow.csv.write_csv if path.suffix == ".csv" else pyarrow.parquet.write_table)(table, path)
    return path


def with_clicks(path, **columns):
    size = len(next(iter(columns.values())))
    random = np.random.default_rng(0)
    usual = {"click": random.integers(2, size=size), "city": ["Oslo"] * size}
    return write(path, **usual | columns)


def columns_of(*paths, **given):
    return choose_schema(paths, None, ColumnSettings(**given)).columns


def ids_in(*paths, **given):
    return [set(entries) for _, _, entries in listed(read_rows(*paths, **given))]


def hashes(*texts):
    return set(map(cityhash.CityHash64, texts))


def some_lists(values=GENRES, size=300):
    chance = random.Random(0)
    return [sorted(chance.sample(values, chance.choice([0, 1, 2, 3, 3]))) for _ in range(size)]


@pytest.mark.parametrize(
    ("form", "values"),
    [
        *[(separator.join, GENRES) for separator in ("|", " | ", ";", ",", ", ", *"\x02^#/+")],
        *[(form, GENRES) for form in (json.dumps, repr, list, lambda x: repr(tuple(x)))],
        (lambda x: str(np.array(x)), GENRES),
        (lambda x: "{" + ",".join(f'"{v}"' if " " in v else v for v in x) + "}", GENRES),
        (lambda x: f"[{', '.join(x)}]", GENRES),
        (" ".join, [genre for genre in GENRES if " " not in genre]),
        *[(lambda x, s=s: s.join(map(str, x)), range(1, 5000, 7)) for s in "|;, "],
        *[(form, range(50)) for form in (list, str, lambda x: str(np.array(x)))],
    ],
)
def test_each_value_of_a_list_is_a_feature(tmp_path, form, values):
    lists = some_lists(values)
    name = "a.parquet" if form is list else "a.csv"
    data = with_clicks(tmp_path / name, tags=list(map(form, lists)), more=["|".join(GENRES)] * 300)
    shared = ["city=Oslo", *(f"more={genre}" for genre in GENRES)]
    expected = [hashes(*shared, *(f"tags={value}" for value in one)) for one in lists]
    assert ids_in(data, multi_valued=["more"]) == expected


@pytest.mark.parametrize(
    "form",
    [
        lambda c: f"https://a.org/{c.choice(GENRES)}?q={'|'.join(c.sample(WORDS, 2))}",
        lambda c: "/".join([c.choice(["Books", "Toys"]), *c.sample(GENRES, c.randint(0, 1))]),
        lambda c: f"{c.randint(1, 9)}/{c.randint(1, 9)}",
        lambda c: "/" + ";".join(c.sample(GENRES, 2)),
        lambda c: " ".join(c.choices(WORDS, k=c.randint(3, 12))),
        lambda c: ", ".join(" ".join(c.choices(WORDS, k=6)) for _ in range(c.randint(1, 3))),
        lambda c: c.choice(["Oslo, Norway", "Bergen, Norway", "Lima, Peru", "Singapore"]),
        lambda c: c.choice(["New York", "York", "San Jose", "San Juan", "New Delhi", "Oslo"]),
        lambda c: f"Mozilla/5.0 ({c.choice(['X11; Linux', 'Windows NT; Win64; x64'])}) Gecko",
        lambda c: f"{c.uniform(0, 60):.3f}|{c.uniform(0, 60):.3f}",
        lambda c: f"({c.randint(0, 5)}, {c.randint(0, 5)}]",
        lambda c: f"10.0.{c.randint(0, 9)}.{c.randint(0, 9)}",
        lambda c: f"{c.randint(1, 3)}.{c.randint(0, 9)}.{c.randint(0, 20)}",
    ],
)
def test_one_thing_is_not_split(tmp_path, form):
    chance = random.Random(0)
    cells = [form(chance) for _ in range(200)] * 2
    assert "x" in columns_of(with_clicks(tmp_path / "a.csv", x=cells)).categorical


def test_commas_in_numbers_are_not_separators(tmp_path):
    cells = [f"{n % 17},{n % 13}" for n in range(300)]
    (data := tmp_path / "a.csv").write_text("click;x\n" + "".join(f"1;{x}\n" for x in cells))
    assert list(columns_of(data).numeric) == ["x"]
    for written in cells, [f"{n**3:,}" for n in range(300)]:
        with pytest.raises(UsageError, match=r"Write plain numbers.*--multi-valued"):
            columns_of(with_clicks(data, x=written))


def test_the_user_says_what_is_split(tmp_path):
    data = with_clicks(tmp_path / "a.csv", x=["a/b", "b|c"])
    assert ids_in(data, multi_valued=["x"], value_separator="/", ignore=["city"]) == [
        hashes("x=a", "x=b"),
        hashes("x=b|c"),
    ]
    data = with_clicks(data, x=list(map("|".join, some_lists())))
    assert not columns_of(data, categorical=["x"]).multi_valued
    with pytest.raises(UsageError, match="--value-separator is for"):
        columns_of(data, value_separator="/")


def test_lists_that_are_no_categories_are_refused(tmp_path):
    with pytest.raises(UsageError, match='column "x" holds list'):
        columns_of(with_clicks(tmp_path / "a.parquet", x=[[0.5, 0.25]]))
    schema = choose_schema([with_clicks(tmp_path / "a.parquet", x=["a"])], None, ColumnSettings())
    lists = with_clicks(tmp_path / "b.parquet", x=[["a", "b"]])
    with pytest.raises(UsageError, match=r'"\[a, b\]" in column "x" is not one value'):
        list(Reader(schema, InputSettings()).blocks([lists]))


def test_times_are_read_as_python_reads_them():
    chance = random.Random(0)
    for _ in range(100):
        zone = datetime.timezone(datetime.timedelta(minutes=30 * chance.randint(-20, 20)))
        seconds = chance.randint(10**9, 4 * 10**9)
        local, utc = (datetime.datetime.fromtimestamp(seconds, z) for z in (zone, datetime.UTC))
        cells = [local.isoformat(), f"{local:%Y-%m-%d %H:%M:%S.%f%z}", f"{utc:%Y/%m/%d %T} UTC"]
        cells += [f"{utc:%FT%T}Z", f" {utc:%F %T} ", *(f"{seconds * 1000**n}" for n in range(4))]
        np.testing.assert_allclose(as_seconds(pa.array(cells), "epoch"), seconds, atol=1e-3, rtol=0)
        cells = pa.array([f"{utc:%Y%m%d%H%M%S}", f"{utc:%Y%m%d}", f"{utc:%F}"])
        assert list(as_seconds(cells, "yyyymmdd")) == [seconds, *[seconds // DAY * DAY] * 2]
        assert as_seconds(pa.array([f"{utc:%y%m%d%H}"]), "yymmddhh") == seconds // 3600 * 3600
    bad = ["", "x", "2026-", "2026-13-01", "2026-01-01T", "2026-01-01 25:00", "2026-01-01 1:00 PM"]
    assert np.isnan(as_seconds(pa.array(bad), "epoch")).all()


def some_times(days=60, size=3000):
    return START + np.sort(np.random.default_rng(1).integers(days * DAY, size=size))


def formatted(form):
    return lambda times: [f"{time:{form}}" for time in times.astype("M8[s]").tolist()]


READ_FORMS = [
    lambda times: times,
    lambda times: times * 1000 + 7,
    lambda times: times + 0.25,
    lambda times: times.astype("M8[s]").astype("M8[ns]"),
    lambda times: pa.array(times, pa.timestamp("s", "+02:00")),
    formatted("%FT%TZ"),
]
OTHER_FORMS = [
    lambda times: pa.array(times.astype("M8[s]").astype("M8[D]")),
    *map(formatted, ["%Y%m%d", "%d.%m.%Y %H:%M", "%m/%d/%y %I:%M %p", "%a, %d %b %Y %T GMT"]),
    *map(formatted, ["%d/%b/%Y:%T +0000", "%c", "%B %d, %Y", "%T"]),
]


@pytest.mark.parametrize("form", READ_FORMS + OTHER_FORMS)
@pytest.mark.parametrize("name", ["createdAt", "zeit"])
def test_a_time_that_says_nothing_gives_nothing(tmp_path, form, name):
    columns = columns_of(with_clicks(tmp_path / "a.parquet", **{name: form(some_times())}))
    assert columns.features == ["city"]
    assert "a time" in columns.left_out[name.lower()]


@pytest.mark.parametrize("form", [*READ_FORMS, lambda times: times / DAY + 25569])
def test_an_hour_and_a_weekday_that_count_are_features(tmp_path, form):
    times = some_times()
    moments = times.astype("M8[s]").tolist()
    noise = np.random.default_rng(0).normal(size=len(times))
    rating = noise + [(time.hour > 17) + (time.weekday() > 4) for time in moments]
    expected = [hashes(f"ts#hour{t.hour}", f"ts#weekday{t.weekday()}") for t in moments]
    assert ids_in(write(tmp_path / "a.parquet", rating=rating, ts=form(times))) == expected


def test_a_drift_gives_periods_and_a_days_own_luck_does_not(tmp_path):
    times, random = some_times(days=400), np.random.default_rng(0)
    days, noise = (times - START) // DAY, random.normal(size=len(times))
    data = write(tmp_path / "a.csv", rating=noise + (days > 200), date=formatted("%F")(times))
    time = columns_of(data).times["date"]
    assert not time.cycles
    assert len(time.edges) > 5
    assert all(edge % DAY == 0 for edge in time.edges)
    lucky = [noise + random.normal(size=400)[days] for _ in range(100)]
    for finds in drifts, partial(recurs, "hour"), partial(recurs, "weekday"):
        assert sum(finds(times, labels) for labels in lucky) <= 2


def test_the_user_says_what_a_time_gives(tmp_path):
    data = with_clicks(tmp_path / "a.csv", x=["2026-01-01 07:30", "", "2026-01-05"])
    assert ids_in(data, time=["x"], ignore=["city"]) == [
        hashes("x#hour7", "x#weekday3"),
        set(),
        hashes("x#hour0", "x#weekday0"),
    ]
    assert ids_in(data, numeric=["x"], ignore=["city"]) == [hashes("x#0"), set(), hashes("x#1")]
    with pytest.raises(UsageError, match='line 2: "1/2/2026" in column "x" is not a time'):
        read_rows(with_clicks(data, x=["1/2/2026"]), time=["x"])


def test_ids_and_amounts_of_ten_digits_are_no_times(tmp_path):
    random = np.random.default_rng(0)
    ids = 1_500_000_000 + random.integers(300, size=1000)
    amounts = random.lognormal(20, 2, 1000).round()
    data = with_clicks(tmp_path / "a.csv", account=ids, candidate=ids, time_ns=amounts)
    assert not columns_of(data).left_out


def test_a_column_that_never_repeats_is_left_out(tmp_path):
    rows, mixed = np.arange(400), np.random.default_rng(0).permutation(400)
    text = [f"r{n}" for n in mixed]
    guests = ["guest"] * 15 + text[15:]
    data = with_clicks(
        tmp_path / "a.csv", id=mixed, request=text, n=rows, rank=mixed, user_id=mixed, who=guests
    )
    assert set(columns_of(data).left_out) == {"id", "request", "n"}
    assert "request" in columns_of(data, categorical=["request"]).categorical
    with pytest.raises(UsageError, match='"request" is different in nearly every row'):
        columns_of(write(data, click=rows % 2, request=text))


def test_an_id_that_repeats_only_beyond_the_sample_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "_ROWS", 200)
    data = with_clicks(tmp_path / "a.csv", device=[f"d{n % 300}" for n in range(900)])
    assert "device" in columns_of(data).categorical


def write_hive(folder, format, days, **options):
    countries = ["no", "se", "a/b c", None]
    rows = [(f"2026-01-{day:02}", c, n) for day in days for c in countries for n in range(20)]
    day, country, n = zip(*rows, strict=True)
    click = [int(one == "no") for one in country]
    table = pa.table({"click": click, "ad": np.array(n) % 3, "day": day, "Country": country})
    by = {"partitioning": ["day", "Country"], "partitioning_flavor": "hive"}
    pyarrow.dataset.write_dataset(table, folder, format=format, **by, **options)
    return folder


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_partitions_are_columns(tmp_path, capsys, format):
    past = write_hive(tmp_path / "lr=0.1" / "past", format, [1, 2, 3])
    later = write_hive(tmp_path / "later", format, [9])
    run = train(tmp_path / "run", past, "--val", later, "--epochs=3")
    assert "Categorical: ad, country." in capsys.readouterr().err
    files = sorted(past.rglob(f"*.{format}"))
    known = hashes("ad=0", "ad=1", "ad=2", "country=no", "country=se", "country=a/b c")
    assert set().union(*ids_in(*files)) == known
    command("evaluate", run, later, "--json")
    assert json.loads(capsys.readouterr().out)["auc"] == 1
    command("predict", run, later, "--keep=day,country", "--out", out := tmp_path / "out.csv")
    row = pyarrow.csv.read_csv(out).to_pylist()[40]
    assert (str(row["day"]), row["country"]) == ("2026-01-09", "no")
    flat = write(tmp_path / "flat.csv", ad=[0], country=["no"])
    scores = predictions(run, flat)[0], looseknit.load(run).score([0, "no"])
    assert scores == pytest.approx([row["prediction"]] * 2)
    command("predict", run, write(flat, ad=[0]), "--out", tmp_path / "b.csv", code=2)
    assert 'no column "country"' in capsys.readouterr().err


def test_partitions_of_files_with_no_header_and_of_the_label(tmp_path):
    files = []
    for click, day, hour in [(0, 1, 5), (1, 2, 6)]:
        folder = tmp_path / f"click={click}/year=2026/day=0{day}/hour={hour}"
        folder.mkdir(parents=True)
        files.append(folder / "part-0.csv")
        files[-1].write_text(f"{3 + click},{day}\n")
    rows = [(label, set(ids)) for label, _, ids in listed(read_rows(*files))]
    assert rows == [(0, hashes("1=3", "2=1", "hour=5")), (1, hashes("1=4", "2=2", "hour=6"))]


def write_ffm(path, ids):
    lines = (
        f"{u % 2} 0:{ids(0, u)}:1 1:{ids(1, u * 7 % 11)}:1 2:{ids(2, u % 3)}:0.5\n"
        for u in range(40)
    )
    path.write_text("".join(lines) * 10)
    return path


def test_ids_within_fields_are_features_of_their_own(tmp_path, capsys):
    data = write_ffm(tmp_path / "a.ffm", lambda field, id: id)
    assert listed(read_rows(data))[0][2] == {0: 1, 2**44: 1, 2**45: 0.5}
    run = train(tmp_path / "run", data, "--epochs=2")
    model, first = looseknit.load(run), predictions(run, data)[0]
    for row in "0:0:1 1:0:1 2:0:0.5", {(0, 0): 1, (1, 0): 1, "2:0": 0.5}:
        assert model.score(row) == pytest.approx(first)
    with pytest.raises(UsageError, match=r"\(field, id\)"):
        model.score({0: 1})
    (other := tmp_path / "a.svm").write_text("1 0:1\n")
    command("evaluate", run, other, code=2)
    assert "needs libffm's fields" in capsys.readouterr().err
    command("evaluate", run, data, "--ffm-ids=global", code=2)
    merged = train(tmp_path / "merged", data, "--ffm-ids=global", "--epochs=1")
    assert json.loads((merged / "summary.json").read_text())["features"] == 40


@pytest.mark.parametrize(
    "ids",
    [
        lambda field, id: 100 * field + id,
        lambda field, id: cityhash.CityHash64(f"{field} {id}") % 9999 if id else 5000,
    ],
)
def test_global_ids_keep_their_meaning(tmp_path, ids):
    row = listed(read_rows(write_ffm(tmp_path / "a.ffm", ids)))[1][2]
    assert row == {ids(0, 1): 1, ids(1, 7): 1, ids(2, 1): 0.5}
