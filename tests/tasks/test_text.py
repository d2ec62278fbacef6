import csv
import gzip
import json
import random
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from sklearn.metrics import accuracy_score, f1_score
from support.sparse import command, summary
from support.texts import reviews, write_reviews, write_tiny_bert

from looseknit.errors import UsageError
from looseknit.files.splits import find_parts
from looseknit.tasks.text import models
from looseknit.tasks.text.corpus import read_corpus, text_files
from looseknit.tasks.text.creation import create_text_task
from looseknit.tasks.text.settings import TextColumns, TextSettings
from looseknit.tasks.text.vocabulary import build_vocabulary, wordpiece

FORMATS = Path(__file__).with_name("formats")
ROWS = [("1", 'So "good", really'), ("0", "电影很差"), ("1", "a b c"), ("0", "no way at all")]
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcdefg"]


def quote(text):
    return '"' + text.replace('"', '""') + '"'


def lines(form, header=""):
    return header + "".join(form(label, text) + "\n" for label, text in ROWS)


def read(path, labelled=True, **columns):
    corpus = read_corpus(path, TextColumns(**columns), labelled)
    return list(zip(corpus.labels or [None] * len(corpus.texts), corpus.texts, strict=True))


@pytest.fixture(scope="module")
def tiny_bert(tmp_path_factory):
    return write_tiny_bert(tmp_path_factory.mktemp("bert"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", lines(lambda y, x: f"{y},{quote(x)}", "label,text\n")),
        (
            "a.csv",
            lines(lambda y, x: f"7;{quote(x)};{y}\r", "\ufeffMy reviews\n\nid;Text;Label\r\n"),
        ),
        ("a.csv", lines(lambda y, x: f"{y},{quote(x)}\n,")),
        ("a.csv", lines(lambda y, x: f"{quote(x)},{y}", "body,stars\n")),
        ("a.txt.gz", lines(lambda y, x: f"{x}\t{y}")),
        ("a.jsonl", lines(lambda y, x: json.dumps({"id": 5, "Text": x, "label": int(y)}) + "\n")),
        ("a.txt", lines(lambda y, x: f"phone 7<<<{y}>>>{x}\r\n")),
        ("a.txt", lines(lambda y, x: f"<<<{y}>>>{x}").replace("\n", "\r")),
    ],
)
def test_every_format_gives_the_same_rows(tmp_path, name, content):
    data = content.encode()
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    assert read(tmp_path / name) == ROWS


def test_parquet_and_paired_files(tmp_path):
    labels, texts = zip(*ROWS, strict=True)
    table = pa.table({"sentence": texts, "label": list(map(int, labels))})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    (folder := tmp_path / "tweets").mkdir()
    for part in ("train", "val", "test"):
        (folder / f"{part}_text.txt").write_text("\n".join(texts))
        (folder / f"{part}_labels.txt").write_text("\n".join(labels) + "\n\n")
    (folder / "mapping.txt").write_text("0\tbad\n1\tgood")
    assert read(tmp_path / "a.parquet") == read(folder / "train_text.txt") == ROWS
    parts = [[folder / f"{part}_text.txt"] for part in ("train", "val", "test")]
    assert list(find_parts([str(folder)], text_files)) == parts
    (tmp_path / "biology_class.parquet").touch()
    assert len(text_files(str(tmp_path / "*.parquet"))) == 2
    (folder / "val_labels.txt").write_text("0\n1\n")
    with pytest.raises(UsageError, match=r"has 4 lines, and .* has 2"):
        read(folder / "val_text.txt")


def test_columns_by_name_or_position_are_joined(tmp_path):
    (path := tmp_path / "a.csv").write_text("3,Title one,Body one\n4,a,b\n3,c,d\n4,e,f\n")
    assert read(path)[0] == ("3", "Title one Body one")
    assert read(path, label="1", text=["3"])[0] == read(path, ignore=["2"])[0] == ("3", "Body one")
    path.write_text("Mood,Head,Body\nup,Title one,Body one\n")
    assert read(path, label="mood", text=["body,head"]) == [("up", "Body one Title one")]
    assert read(path, label="1") == [("up", "Title one")]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "label,text\n1,a\n0,b,c\n1,d\n", "line 3: it has 3 cells"),
        ("a.csv", "label,text\n1,a\n0,b\n,c\n", 'line 4: the label "" is not'),
        ("a.csv", "mood,who,text\nup,me,a b\n", "give --label"),
        ("a.csv", "label,text\n1,a\n1,b\n", "1 different labels"),
        ("a.jsonl", '{"text": "a", "label": 1}\n[1]\n', "line 2: .* is not a JSON object"),
        ("a.txt", "<<<1>>>a\nb\n", "line 2: .* is not <<<label>>>text"),
        ("a.txt", "just some\nplain lines\n", "give --label"),
    ],
)
def test_what_is_wrong_is_named(tmp_path, name, content, words):
    (tmp_path / name).write_text(content)
    with pytest.raises(UsageError, match=words):
        data = [str(tmp_path / name)]
        create_text_task(TextSettings(model="albert"), data).read_training(data)


def test_labels_alone_are_not_taken_for_texts(tmp_path):
    (path := tmp_path / "a.csv").write_text("Label\ngood\nbad\n")
    with pytest.raises(UsageError, match='no column of text, only the label "label"'):
        read(path, labelled=False, label="label", text=["text"])
    path.write_text("good\nbad\n")
    assert read(path, labelled=False, label="1", text=["2"]) == [(None, "good"), (None, "bad")]


def test_truncation_and_the_map_of_ids(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(TOKENS))
    (tmp_path / "vocab_map_ids.txt").write_text("0\n1\n2\n3\n10\n11\n12\n13\n14\n1\n1\n")
    (data := tmp_path / "a.txt").write_text("<<<x>>>A b c d e\n<<<y>>>g z\n")
    options = dict(vocab=str(tmp_path / "vocab.txt"), max_length=5, truncation="cyclic")
    task = create_text_task(TextSettings(model="albert", **options), data := [str(data)])
    assert task.spec.architecture["vocab_size"] == 15
    random.seed(0)
    windows = {tuple(task.read_training(data)[0][0].tolist()) for _ in range(60)}
    assert windows == {(2, *(10 + (n + i) % 5 for i in range(3)), 3) for n in range(5)}
    for examples in (task.read(data, labelled=True), task.read_training(data, at_server=True)):
        assert [ids.tolist() for ids, _ in examples] == [[2, 10, 11, 12, 3], [2, 1, 1, 3, -1]]


def test_a_built_vocabulary_parts_chinese_and_spells_out_new_words():
    texts = ["电影很好 playing", "Playing 很好, pal"]
    assert (tokens := build_vocabulary(texts, 99)) == build_vocabulary(texts[::-1], 99)
    expected = ["[CLS]", "很", "好", "playing", "p", "##i", "##n", "[UNK]", "[SEP]"]
    assert wordpiece(tokens).encode("很好 PLAYING pin 差").tokens == expected


def test_a_server_cannot_name_code_in_an_architecture():
    named = {"auto_map": {"AutoModel": "a--b.C"}, "_attn_implementation": "a/b"}
    named |= {"attn_implementation": "a/b", "quantization_config": {}}
    config = models.build(models.SMALL_ALBERT | {"vocab_size": 9} | named, 2).transformer.config
    assert "a/b" not in f"{vars(config)}"
    assert not hasattr(config, "auto_map")


def test_a_model_folder_is_trained_scored_and_predicts_by_itself(
    tmp_path, tiny_bert, capsys, device
):
    (tmp_path / "names.txt").write_text("Bad\nGood\nNever")
    shutil.copytree(tiny_bert, model := tmp_path / "model")
    data, run, out = write_reviews(tmp_path / "a.csv", 200), tmp_path / "run", tmp_path / "out.csv"
    options = [
        "--model",
        model,
        "--labels",
        tmp_path / "names.txt",
        "--lr=0.01",
        "--device",
        device,
    ]
    command("train", "text", data, *options, "--out", run)
    assert summary(run)["accuracy"] == 1
    shutil.rmtree(model)
    truth, texts = zip(*reviews(40, seed=1), strict=True)
    truth = [label.title() if n % 7 else "Never" for n, label in enumerate(truth)]
    (new := tmp_path / "new.txt").write_text("\n".join(texts))
    command("predict", run, new, "--out", out)
    said = [row["prediction"] for row in csv.DictReader(out.read_text().splitlines())]
    new.write_text("".join(f"{x}\t{y}\n" for x, y in zip(texts, truth, strict=True)))
    command("evaluate", run, new, "--json", "--text=1", "--label=2")
    scores = json.loads(capsys.readouterr().out)
    assert scores["accuracy"] == pytest.approx(accuracy_score(truth, said))
    assert scores["macro_f1"] == pytest.approx(f1_score(truth, said, average="macro"))


def test_a_label_is_one_class_however_it_is_typed(tmp_path, tiny_bert):
    labels = ["café", "Cafe\u0301", "café.", "\uff43afé", "C", "C++"]
    (tmp_path / "a.txt").write_text("".join(f"<<<{label}>>>film\n" for label in labels))
    command("train", "text", tmp_path / "a.txt", "--model", tiny_bert, "--out", tmp_path / "run")
    assert len(json.loads((tmp_path / "run/config.json").read_text())["task"]["classes"]) == 3


def test_padding_changes_no_output(tiny_bert):
    model = models.build(models.fetch(str(tiny_bert))[0], 2, weights=str(tiny_bert)).eval()
    ids = torch.tensor([[2, 7, 3, -1, -1, -1], [2, 7, 8, 9, 3, -1]])
    plain = model.transformer(ids[:1, :3]).logits
    torch.testing.assert_close(model(ids)[:1], plain)


def test_clients_from_a_column(tmp_path, tiny_bert, capsys):
    rows = [f"p{n % 3}\t{label}\t{text}\n" for n, (label, text) in enumerate(reviews(30))]
    (data := tmp_path / "a.tsv").write_text("Phone\tlabel\ttext\n" + "".join(rows))
    options = ["--partition-by=phone", "--model", tiny_bert, "--rounds=1"]
    command("fed", "simulate", "text", data, *options, "--out", tmp_path / "run")
    assert "3 clients, with 10 to 10 examples" in capsys.readouterr().err


def test_the_recipe_runs_as_written(tmp_path, capsys):
    for n in range(3):
        rows = (f"<<<{row % 4}>>>{text}\n" for row, (_, text) in enumerate(reviews(4, n)))
        (tmp_path / f"{n}.txt").write_text("".join(rows))
    data = [tmp_path / "0.txt", tmp_path / "1.txt", "--server-data", tmp_path / "2.txt"]
    command("fed", "simulate", "text", *data, "--config=albert", "--out", tmp_path / "run")
    assert "2,872,684 parameters" in (said := capsys.readouterr().err)
    assert "no effect" not in said
    assert summary(tmp_path / "run")["round"] == 10


def test_a_model_that_is_not_there_gets_one_message(tmp_path, capsys):
    data = write_reviews(tmp_path / "a.csv", 4)
    command("train", "text", data, "--model", tmp_path, "--out", tmp_path / "run", code=2)
    assert "cannot be loaded" in capsys.readouterr().err


def test_the_first_format_scores_as_it_did(tmp_path, capsys):
    command("evaluate", FORMATS / "1", write_reviews(tmp_path / "a.csv", 100), "--json")
    scores, then = json.loads(capsys.readouterr().out), summary(FORMATS / "1")
    assert scores == pytest.approx({name: then[name] for name in scores}, rel=1e-3)
