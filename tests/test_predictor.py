"""`looseknit.load` and `transformers.pipeline` give what `looseknit predict` gives."""

import csv
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import transformers
from PIL import Image
from support.commands import ROOT
from support.federation import write_rows
from support.pictures import colour_folders
from support.sparse import clicks, command, write_libsvm
from support.texts import reviews, write_reviews, write_tiny_bert
from support.tracks import walkers, write_tracks

import looseknit


def train_and_predict(folder, task, data, *options, own=()):
    command("train", task, data, *options, "--out", folder / "run")
    command("predict", folder / "run", data, *own, "--out", folder / "out.csv")
    with (folder / "out.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def assert_same(rows, written, but=()):
    assert len(rows) == len(written) > 0
    for row, cells in zip(rows, written, strict=True):
        assert list(row) == list(cells)
        for name in cells.keys() - but:
            if isinstance(row[name], float):
                assert row[name] == pytest.approx(float(cells[name]), abs=2e-5)
            else:
                assert cells[name] == ("" if row[name] is None else str(row[name]))


def test_images(tmp_path):
    written = train_and_predict(tmp_path, "image", colour_folders(tmp_path / "a"), "--epochs=1")
    model, paths = looseknit.load(tmp_path / "run"), [row["input"] for row in written]
    assert_same(model.predict_files(tmp_path / "a"), written)
    assert_same(model.predict(paths), written)
    for form in (Image.open, lambda path: np.asarray(Image.open(path))):
        assert_same(model.predict(map(form, paths)), written, but=["input"])
    assert model.predict([]) == []
    for bad in (paths[0], [np.zeros((12, 12))]):
        with pytest.raises(looseknit.UsageError):
            model.predict(bad)


@pytest.mark.parametrize("kind", ["pretrained", "scratch", "mapped"])
def test_text_and_its_pipeline(tmp_path, kind):
    options = ["--model", write_tiny_bert(tmp_path / "bert") if kind == "pretrained" else "albert"]
    if kind == "mapped":
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "great", "awful", "the", "film", "好"]
        (tmp_path / "vocab.txt").write_text("\n".join(tokens))
        (tmp_path / "vocab_map_ids.txt").write_text("\n".join("012376541"))
        options += ["--vocab", tmp_path / "vocab.txt"]
    data, texts = write_reviews(tmp_path / "a.csv", 16), [text for _, text in reviews(16)]
    written = train_and_predict(tmp_path, "text", data, *options, "--epochs=1", "--max-length=7")
    assert_same(looseknit.load(tmp_path / "run").predict(texts), written)
    command("export", tmp_path / "run", "--to=transformers", "--out", tmp_path / "exported")
    if kind == "scratch":
        new, out = tmp_path / "new.csv", tmp_path / "kept.csv"
        new.write_text(f"id,text,input\n007,{texts[0]},-73.98\n,,\n008,{texts[1]},x\n")
        command("predict", tmp_path / "run", new, "--keep=id,input", "--out", out)
        rows = list(csv.DictReader(out.read_text().splitlines()))
        kept = [(row.pop("id"), row.pop("input_input")) for row in rows]
        assert kept == [("007", "-73.98"), ("", ""), ("008", "x")]
        assert rows[::2] == written[:2]
    export = ["export", tmp_path / "run", "--to=transformers", "--out"]
    command(*export, tmp_path / "run", "--overwrite", code=2)
    command(*export, tmp_path / "exported")
    for name in ("notes.json", "added_tokens.json"):
        (tmp_path / "exported" / name).write_text('{"of another model": 5}')
    command(*export, tmp_path / "exported", code=2)
    command(*export, tmp_path / "exported", "--overwrite")
    assert (tmp_path / "exported/notes.json").exists()
    assert not (tmp_path / "exported/added_tokens.json").exists()
    classify = transformers.pipeline("text-classification", str(tmp_path / "exported"))
    for size in (1, 5):
        said = classify(texts, truncation=True, batch_size=size)
        rows = [{"input": "", "prediction": x["label"], "probability": x["score"]} for x in said]
        assert_same(rows, written, but=["input"])


def test_tracks(tmp_path):
    written = train_and_predict(tmp_path, "tracks", write_tracks(tmp_path / "a.csv"), "--epochs=1")
    assert_same(looseknit.load(tmp_path / "run").predict(walkers()), written, but=["scene"])


def test_an_own_task(tmp_path):
    task, data = f"{ROOT}/examples/own_task.py:Rows", write_rows(tmp_path / "a.txt", 40, seed=0)
    written = train_and_predict(tmp_path, task, data, own=["--task", task])
    inputs = np.loadtxt(data, dtype=np.float32)[:, :4]
    assert_same(looseknit.load(tmp_path / "run", task=task).predict(inputs), written)
    with pytest.raises(looseknit.UsageError, match="Give your copy"):
        looseknit.load(tmp_path / "run")


def test_a_table_row_from_many_threads(tmp_path):
    chance, rows = random.Random(0), []
    for _ in range(600):
        city, shop = chance.choice([" Köln", "a,b", "", None, True]), chance.choice([7, 7.0, 8])
        price = chance.choice([round(chance.expovariate(0.1), 2)] * 5 + [None, "n/a"])
        click = chance.random() < (0.8 if city == " Köln" or shop == 8 else 0.2)
        rows.append({"City": city, "click": int(click), "shop": shop, "price": price})
    with (data := tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    written = train_and_predict(tmp_path, "fm", data, "--numeric=price", "--early-stopping=0")
    model = looseknit.load(tmp_path / "run")
    assert len({row["prediction"] for row in written}) > 30
    with ThreadPoolExecutor(8) as threads:
        scores = list(threads.map(model.score, rows * 5))
    assert_same([{"prediction": score} for score in scores], written * 5)
    assert_same(model.predict([row["City"], row["shop"], row["price"]] for row in rows), written)
    assert_same(model.predict_files(data), written)
    bad = {'no "price"': {"city": "", "shop": 1}, "not a number": ["", 1, "x"], "a dict": "a,1,2"}
    for message, row in bad.items():
        with pytest.raises(looseknit.UsageError, match=message):
            model.score(row)


def test_a_libsvm_row(tmp_path):
    X, y = clicks(400)
    written = train_and_predict(tmp_path, "fm", data := write_libsvm(tmp_path / "a.svm", X, y))
    model, lines = looseknit.load(tmp_path / "run"), data.read_text().splitlines()
    assert_same(model.predict(lines), written)
    assert_same(model.predict(line.split(maxsplit=1)[1] for line in lines), written)
    assert_same(model.predict(dict(x.split(":") for x in y.split()[1:]) for y in lines), written)
    with pytest.raises(looseknit.UsageError, match="Write decimals with a point"):
        model.score("3:0,5")


def test_a_criteo_row(tmp_path):
    chance = random.Random(0)
    lines = [
        "\t".join([str(n % 2), *[str(90 * (n % 2))] * 13, *chance.choices(["", "0a1b2c3d"], k=26)])
        for n in range(400)
    ]
    (data := tmp_path / "day").write_text("\n".join(lines))
    written, model = train_and_predict(tmp_path, "fm", data), looseknit.load(tmp_path / "run")
    assert_same(model.predict(lines), written)
    assert_same(model.predict(line[2:] for line in lines), written)


def test_a_forecast_keeps_the_cells_of_its_tracks_last_row(tmp_path):
    points = [(f, a) for f in range(21, -1, -1) for a in (7, 8)]
    lines = "".join(f"{f},{a},{f},{a},seen {a} at {f}\n" for f, a in points)
    (data := tmp_path / "a.csv").write_text(f"frame,id,x,y,note\n{lines}")
    options = "--model=constant-velocity"
    rows = train_and_predict(tmp_path, "tracks", data, options, own=["--keep=note"])
    assert {(r["id"], r["note"]) for r in rows} == {("7", "seen 7 at 21"), ("8", "seen 8 at 21")}
