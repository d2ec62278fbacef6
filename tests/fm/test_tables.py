import bisect
import csv
import json
import re

import cityhash
import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
from support.commands import ROOT
from support.sparse import (
    assert_same_model,
    clicks,
    command,
    listed,
    predictions,
    read_rows,
    sigmoid,
    summary,
    train,
    write_libsvm,
)

from looseknit.errors import UsageError

TABLE = "user,city,price,click\n7,Oslo,0.5,1\n8,Lima,2.5,0\n7,,,0\n9,Oslo,9.25,1\n"


def parsed(tmp_path, text, name="a.csv", **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return listed(read_rows(tmp_path / name, **options))


def write_shop(path, rows=1500, seed=0, scale=1):
    random = np.random.default_rng(seed)
    price, city = random.exponential(20, rows).round(2) * scale, random.integers(5, size=rows)
    click = random.random(rows) < sigmoid(2 - price / 10 + (city == 2) * 2)
    lines = (f"r{n},c{city[n]},{price[n]},{int(click[n])}\n" for n in range(rows))
    path.write_text("order,City,price,click\n" + "".join(lines))
    return path


def test_a_cell_is_the_hash_of_its_column_and_its_value_or_bin(tmp_path):
    names = ["user=7 city=Oslo price#0", "user=8 city=Lima price#1", "user=7"]
    names.append("user=9 city=Oslo price#2")
    expected = [dict.fromkeys(map(cityhash.CityHash64, row.split()), 1) for row in names]
    assert parsed(tmp_path, TABLE) == list(zip([1, 0, 0, 1], [1] * 4, expected, strict=True))


def test_the_test_vectors_in_the_docs():
    page = (ROOT / "docs" / "fm-formats.md").read_text()
    vectors = re.findall(r"^\| `(.+)` \| (\d{10,}) \|$", page, re.MULTILINE)
    assert len(vectors) >= 4
    assert [(text, str(cityhash.CityHash64(text))) for text, _ in vectors] == vectors


@pytest.mark.parametrize(
    "text",
    [
        TABLE.replace(",", "\t"),
        TABLE.replace(",", "|"),
        TABLE.replace(",", ";").replace(".", ","),
        TABLE.replace(",", " , "),
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        "Clicks in May\n\n" + TABLE.replace("\n8", "\n\n,,,\n8") + "\n\n",
        TABLE.replace("user,city,price,click", "User,CITY,Price,Click"),
        TABLE.replace("Oslo", '"Oslo"').replace(",1\n", ",TRUE\n").replace(",0\n", ",false\n"),
        TABLE.replace("7,", "7.0,").replace(",,,", ",,NA,"),
        TABLE.replace(",", "::"),
        TABLE.replace(",,,", ",NA,NA,").replace(",", " ").replace(" NA NA", ' "" NA'),
        TABLE.replace("\n7,,", "\n\ufeffUser,City,Price,Click\n7,,"),
        "".join(",".join(line.split(",")[::-1]) + "\n" for line in TABLE.splitlines()),
    ],
)
def test_a_table_as_people_save_it(tmp_path, text):
    assert parsed(tmp_path, text) == parsed(tmp_path, TABLE)


def test_parquet_gives_the_rows_of_its_csv(tmp_path):
    rows = parsed(tmp_path, TABLE)
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(tmp_path / "a.csv"), tmp_path / "a.data")
    assert listed(read_rows(tmp_path / "a.data")) == rows


@pytest.mark.parametrize("separator", [",", "::", " ", "^"])
def test_a_table_with_no_header_takes_positions(tmp_path, separator):
    text = TABLE.split("\n", 1)[1].replace(",,,", ",?,?,").replace(",", separator)
    text = text.replace("Oslo", "3").replace("Lima", "4")
    rows = parsed(tmp_path, text, "a.dat", label="4", ignore=["2", "3"], weight=None)
    assert [(label, list(ids)) for label, _, ids in rows][::3] == [
        (1, [cityhash.CityHash64(text)]) for text in ("1=7", "1=9")
    ]


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        (TABLE + "1,2\n", {}, "line 6: it has 2 cells"),
        (TABLE + "1,x,1,maybe\n", {}, 'line 6: "maybe" in column "click"'),
        (TABLE + "1,x,cheap,1\n", dict(numeric=["price"]), 'line 6: "cheap" in column "price"'),
        (TABLE.replace("8,Lima", '8,"Lima'), {}, "line 3"),
        (TABLE + "Total,,12.25,2\n,,,\n", {}, "line 6: it holds the totals"),
        (TABLE.replace(",", ";").replace(".", ",") + "SUM:;;12,25;\n", {}, "holds the totals"),
        (TABLE.replace("9.25", '"1,209.25"'), {}, "Write plain numbers"),
        (TABLE.replace("Lima", "Köln").encode("latin-1"), {}, "line 3: it is not UTF-8"),
        (TABLE.replace("click", "bought"), {}, "give --label"),
        (TABLE, dict(label="clik"), 'Did you mean "click"'),
        (TABLE, dict(ignore=["click"]), "both --label and --ignore"),
        (TABLE.replace("city", "USER"), {}, "two columns"),
    ],
)
def test_what_is_wrong_is_named(tmp_path, text, options, words):
    with pytest.raises(UsageError, match=words):
        parsed(tmp_path, text, **options)


@pytest.mark.parametrize(("name", "form"), [("a.csv", "{},u{}\n"), ("a.svm", "{} {}:1\n")])
def test_a_stray_label_among_clicks_is_refused(tmp_path, capsys, name, form):
    rows = (form.format(7 if n == 40 else n % 2, n % 5) for n in range(60))
    (data := tmp_path / name).write_text(
        ("click,user" if "csv" in name else "# a") + "\n\n" + "".join(rows)
    )
    (clean := tmp_path / f"clean-{name}").write_text(data.read_text().replace("\n7", "\n1"))
    for given in ([data], [clean, "--val", data]):
        train(tmp_path / "run", *given, code=2)
        assert f"{data}, line 43: the label is 7" in capsys.readouterr().err


def test_small_weights_give_the_model_of_their_ratios(tmp_path):
    X, y = clicks(200)
    runs = []
    for weight in (1, 2**-14):
        data = write_libsvm(tmp_path / f"{weight}.svm", X, y, [weight] * len(y))
        runs.append(train(tmp_path / str(weight), data, "--epochs=2"))
    assert_same_model(*runs, features=X.shape[1])


def test_a_brand_named_total_is_data(tmp_path):
    assert len(parsed(tmp_path, TABLE + "Total,Oslo,99.5,1\n")) == 5


def test_totals_below_many_chunks_are_found(tmp_path):
    rows = "".join(f"{'shop' * 25}{n % 7},{n % 2}\n" for n in range(30_000))
    with pytest.raises(UsageError, match="line 30002: it holds the totals"):
        parsed(tmp_path, f"shop,click\n{rows}Grand total,15000\n")


def test_a_server_can_predict_from_the_text_export_and_the_config(tmp_path, capsys):
    run = train(tmp_path / "run", data := write_shop(tmp_path / "a.csv"), "--ignore", "order")
    assert (
        "Categorical: city.\nNumeric, in bins: price.\nIgnored: order." in capsys.readouterr().err
    )
    assert summary(run)["auc"] > 0.8
    command("export", run, "--to=text", "--out", tmp_path / "model.txt")
    lines = [line.split("\t") for line in (tmp_path / "model.txt").read_text().splitlines()]
    model = {id: np.array(numbers, float) for id, *numbers in lines if id[0] != "#"}
    edges = json.loads((run / "config.json").read_text())["task"]["input"]["columns"]["numeric"]

    def predict(row):
        bin = bisect.bisect_right(edges["price"], float(row["price"]))
        a, b = (model[str(cityhash.CityHash64(t))] for t in (f"city={row['City']}", f"price#{bin}"))
        return sigmoid(model["intercept"][0] + a[0] + b[0] + a[1:] @ b[1:])

    expected = list(map(predict, csv.DictReader(data.read_text().splitlines())))
    np.testing.assert_allclose(predictions(run, data), expected, atol=1e-6)


def test_tomorrows_file_is_read_as_todays_was(tmp_path):
    first = train(tmp_path / "a", write_shop(tmp_path / "a.csv"), "--ignore=order")
    second = train(tmp_path / "b", write_shop(tmp_path / "b.csv", 600, 1, 3), "--init-from", first)
    tasks = [json.loads((run / "config.json").read_text())["task"] for run in (first, second)]
    assert tasks[0] == tasks[1]
    assert summary(second)["features"] == summary(first)["features"]
    train(tmp_path / "c", tmp_path / "b.csv", "--init-from", first, "--categorical=price", code=2)


@pytest.mark.parametrize(("head", "rows"), [("city,n", "c0,1\n,\n\nc1,1"), ("city", "c0\n\nc1\n")])
def test_an_empty_row_gets_its_prediction(tmp_path, head, rows):
    lines = "".join(f"{n % 2},c{n % 2},1\n" for n in range(60))
    (tmp_path / "a.csv").write_text(f"click,city,n\n{lines}")
    run = train(tmp_path / "run", tmp_path / "a.csv", "--ignore=n", "--epochs=2")
    (tmp_path / "new.csv").write_text(f"{head}\n{rows}\n")
    low, unknown, high = predictions(run, tmp_path / "new.csv")
    assert low < unknown < high


def test_predictions_carry_ids_and_stay_in_line_past_bad_rows(tmp_path, capsys):
    run = train(tmp_path / "run", write_shop(tmp_path / "a.csv"), "--ignore=order")
    new, out = tmp_path / "new.csv", tmp_path / "out.csv"
    new.write_text("price;city;order\n1,5;c2;007\nfree;c1;008\n90;c9;=1+1\n")
    command("predict", run, new, "--out", out, "--keep=order", code=2)
    assert "new.csv, line 3" in capsys.readouterr().err
    assert not out.exists()
    command("predict", run, new, "--out", out, "--keep=order", "--max-bad-rows=1")
    ids, chances = zip(*csv.reader(out.read_text().splitlines()), strict=True)
    assert ids == ("order", "007", "008", "'=1+1")
    assert float(chances[1]) > 0.8 > 0.4 > float(chances[3])
    assert chances[2] == ""


def test_a_category_spelt_in_two_ways_is_named(tmp_path, capsys):
    (tmp_path / "a.csv").write_text(TABLE + "9,OSLO ,1.5,0\n")
    command("train", "fm", tmp_path / "a.csv", "--out", tmp_path / "run")
    assert '"Oslo" and "OSLO", which count as two' in capsys.readouterr().err
